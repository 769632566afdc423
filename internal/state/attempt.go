// Package state is what a job keeps on disk, so that its daemons find each other and so that a crash
// leaves evidence of the files that it may have damaged.
//
//	.lexfs-JOB/            mode 0700
//	    ATTEMPT/           a requeued job has the same id, so each attempt has its own directory
//	        invitation     the rendezvous: node 0's address and the job's secret, while the job lasts
//	        journal.NODE   who that daemon is, and the files in flight whose home it is
//	        emptied.ID     a later attempt has emptied this file, so the records of it no longer apply
//
// A job that ends well removes all of it.
package state

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
)

const (
	format = 1

	jobPrefix      = ".lexfs-"
	rendezvousName = "invitation"
	journalPrefix  = "journal."
	emptiedPrefix  = "emptied."
	draftPrefix    = "draft." // a file that is about to take one of the names above

	attemptTime = "20060102T150405.000Z"
)

// ErrUntrusted marks a state directory that another user may have made, or may read.
var ErrUntrusted = errors.New("not a private directory of this user")

// Attempt is the directory of one attempt of a job.
type Attempt struct {
	Name string // these sort by age

	job      string
	top, dir *backing.Dir
}

// Rendezvous is what node 0 publishes so that other daemons can join its attempt.
type Rendezvous struct {
	Format int               `json:"format"`
	Job    string            `json:"job"`
	Nodes  int               `json:"nodes"`
	Terms  map[string]string `json:"terms"` // what all daemons must agree on
	Run    string            `json:"run"`   // names the `lexfs run` that started them, if one did
	Addr   string            `json:"addr"`
	Addrs  string            `json:"addrs,omitempty"` // Addr and those on node 0's other links, with commas between
	Secret []byte            `json:"secret"`
	Leader Process           `json:"leader"`
}

// CheckJob reports why an id cannot name a job.
func CheckJob(job string) error {
	switch {
	case job == "" || len(job) > 200:
		return errors.New("it must be 1 to 200 bytes long")
	case strings.ContainsFunc(job, func(r rune) bool { return r == '/' || r < ' ' || r == '\uFFFD' }):
		return errors.New("it becomes part of a file name, so it must be text without a slash or a control character")
	}
	return nil
}

// openPrivate opens a directory that only this user can enter. The check is made on the descriptor, so
// what is checked is what is used.
func openPrivate(parent *backing.Dir, name string) (*backing.Dir, error) {
	dir, err := parent.Sub(name)
	if errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil, fmt.Errorf("%s/%s is a link or a file, %w", parent.Path(), name, ErrUntrusted)
	} else if err != nil {
		return nil, err
	}
	st, err := dir.Stat(".")
	if errors.Is(err, unix.EACCES) {
		err = fmt.Errorf("%s cannot be entered: %w", dir.Path(), ErrUntrusted)
	} else if err == nil && (int(st.Uid) != os.Geteuid() || st.Mode&0o077 != 0) {
		err = fmt.Errorf("%s has owner %d and mode %04o: %w", dir.Path(), st.Uid, st.Mode&0o7777, ErrUntrusted)
	}
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// Begin makes a new attempt in top, which must stay open for as long as the attempt.
func Begin(top *backing.Dir, job string) (a *Attempt, err error) {
	// An attempt that is just ending removes the job's directory if it finds it empty.
	for range 5 {
		if a, err = begin(top, job); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return a, err
}

func begin(top *backing.Dir, job string) (*Attempt, error) {
	if err := top.Mkdir(jobPrefix+job, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	jobDir, err := openPrivate(top, jobPrefix+job)
	if err != nil {
		return nil, err
	}
	defer jobDir.Close()
	name := time.Now().UTC().Format(attemptTime) + "-" + rand.Text()[:8]
	if err := jobDir.Mkdir(name, 0o700); err != nil {
		_ = top.Rmdir(jobPrefix + job) // unless it holds older attempts
		return nil, err
	}
	dir, err := openPrivate(jobDir, name)
	if err != nil {
		return nil, err
	}
	a := &Attempt{Name: name, job: job, top: top, dir: dir}
	if err := errors.Join(syncNames(jobDir), syncNames(top)); err != nil {
		a.Remove()
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

// syncNames tolerates a filesystem that cannot sync a directory, and a directory that can be written but
// not listed.
func syncNames(dir *backing.Dir) error {
	err := dir.SyncDir(".")
	if errors.Is(err, unix.EINVAL) || errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EACCES) {
		return nil
	}
	return err
}

// refresh asks the server for a directory's attributes. An NFS client trusts its memory that a name does not
// exist until it sees that the directory has changed, and left alone it looks only every 30 to 60 s.
func refresh(dir *backing.Dir) { _, _ = dir.Stat(".") }

// Attempts opens the attempts of a job, newest first. The caller closes them.
func Attempts(top *backing.Dir, job string) ([]*Attempt, error) {
	refresh(top)
	jobDir, err := openPrivate(top, jobPrefix+job)
	if err != nil {
		return nil, unlessGone(err)
	}
	defer jobDir.Close()
	return attemptsIn(top, jobDir, job)
}

func attemptsIn(top, jobDir *backing.Dir, job string) ([]*Attempt, error) {
	entries, err := jobDir.List(".")
	var all []*Attempt
	for _, e := range slices.Backward(entries) {
		if _, ok := attemptStart(e.Name); !ok {
			continue
		}
		dir, subErr := jobDir.Sub(e.Name)
		if subErr == nil {
			all = append(all, &Attempt{Name: e.Name, job: job, top: top, dir: dir})
		}
		err = errors.Join(err, unlessGone(subErr))
	}
	return all, unlessGone(err)
}

func attemptStart(name string) (time.Time, bool) {
	stamp, _, _ := strings.Cut(name, "-")
	start, err := time.Parse(attemptTime, stamp)
	return start, err == nil
}

// unlessGone drops the error of finding that another daemon has removed something.
func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESTALE) {
		return nil
	}
	return err
}

// Path is for messages.
func (a *Attempt) Path() string { return a.dir.Path() }

// Close closes the directory and leaves it on disk.
func (a *Attempt) Close() error { return a.dir.Close() }

// Publish writes the rendezvous, whole or not at all.
func (a *Attempt) Publish(inv Rendezvous) error {
	inv.Format, inv.Job, inv.Leader = format, a.job, self()
	text, err := json.Marshal(inv)
	if err != nil {
		return err
	}
	f, err := a.dir.Open(draftPrefix+rendezvousName, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(text, 0)
	if err = errors.Join(err, f.Close()); err == nil {
		err = a.dir.Rename(draftPrefix+rendezvousName, rendezvousName, 0)
	}
	if err != nil {
		_ = a.dir.Unlink(draftPrefix + rendezvousName) // the first error says more
	}
	return err
}

// Rendezvous reports false if the attempt is not, or no longer, open to daemons.
func (a *Attempt) Rendezvous() (inv Rendezvous, ok bool) {
	refresh(a.dir)
	text, err := a.dir.ReadFile(rendezvousName, 64<<10)
	if err != nil || json.Unmarshal(text, &inv) != nil {
		return inv, false
	}
	// Another user who can write to the backing can give one job's directory the name of another's.
	return inv, inv.Job == a.job
}

// Withdraw removes the rendezvous, and the secret with it.
func (a *Attempt) Withdraw() {
	_ = a.dir.Unlink(rendezvousName) // one that stays names a dead daemon, and is passed over
}

// Remove removes the attempt if no journal is left in it, and the job's directory if that was the last.
func (a *Attempt) Remove() {
	a.Withdraw()
	if a.top.Rmdir(jobPrefix+a.job+"/"+a.Name) == nil {
		_ = a.top.Rmdir(jobPrefix + a.job)
	}
}
