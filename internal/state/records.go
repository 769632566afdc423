package state

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
)

// Kind is what may be wrong with a file. A greater one is graver.
type Kind int

// The kinds of record.
const (
	Interrupted Kind = iota + 1 // all that was written is stored, but its writer was cut short
	InFlight                    // written and not yet synced
	Failed                      // some of what was written is lost
)

// Record is a journal's word on one file.
type Record struct {
	Path    string // relative to Backing, when it was recorded
	Backing string
	Kind    Kind
	Cause   string
	Job     string
	Node    int
	Live    bool // a daemon of that attempt still runs

	file   identity
	mark   string // the name that would cancel it, relative to the directory that holds the state
	copied string // if the tree has been copied since, the file's path in the copy
	owner  int    // of the state
}

type identity struct {
	ino   uint64
	birth int64
	owner int
}

func identify(name string) (identity, error) {
	var x unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, name, 0, unix.STATX_INO|unix.STATX_UID|unix.STATX_BTIME, &x)
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) { // an old kernel, or a container's filter
		var st unix.Stat_t
		err = unix.Stat(name, &st)
		return identity{ino: st.Ino, owner: int(st.Uid)}, err
	}
	id := identity{ino: x.Ino, owner: int(x.Uid)}
	if x.Mask&unix.STATX_BTIME != 0 {
		id.birth = x.Btime.Sec*1e9 + int64(x.Btime.Nsec)
	}
	return id, err
}

// Evidence is what jobs have recorded in one directory.
type Evidence struct {
	Records    []Record
	Unreadable []string // state that could not be read, each with the reason
	Running    []string // the jobs that live

	byInode map[uint64][]int
	byPath  map[string][]int
}

// Records reads the state directories that lie directly in top.
func Records(top string) (*Evidence, error) {
	dir, err := backing.OpenDir(top, backing.Options{})
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return RecordsIn(dir)
}

// RecordsIn is Records for a directory that is open, and may lie under a mount.
func RecordsIn(top *backing.Dir) (*Evidence, error) {
	ev := &Evidence{}
	var err error
	ev.Unreadable, err = survey(top, func(a *Attempt, c contents) {
		if ev.add(c.records); c.live {
			ev.Running = append(ev.Running, a.job)
		}
	})
	return ev, err
}

func (ev *Evidence) add(records []Record) {
	if ev.byInode == nil {
		ev.byInode, ev.byPath = map[uint64][]int{}, map[string][]int{}
	}
	for _, r := range records {
		ev.byInode[r.file.ino] = append(ev.byInode[r.file.ino], len(ev.Records))
		if r.copied != "" {
			ev.byPath[r.copied] = append(ev.byPath[r.copied], len(ev.Records))
		}
		ev.Records = append(ev.Records, r)
	}
}

// Of returns the gravest record of a file, under whatever name the file has now.
func (ev *Evidence) Of(file string) (gravest Record, ok bool) {
	for _, i := range ev.matching(file) {
		if r := ev.Records[i]; r.Kind > gravest.Kind {
			gravest, ok = r, true
		}
	}
	return gravest, ok
}

func (ev *Evidence) matching(file string) (found []int) {
	if len(ev.Records) == 0 {
		return nil
	}
	id, err := identify(file)
	if err != nil {
		return nil
	}
	for _, i := range ev.byInode[id.ino] {
		if then := ev.Records[i].file.birth; then == 0 || id.birth == 0 || then == id.birth {
			found = append(found, i)
		}
	}
	if len(ev.byPath) > 0 {
		abs, _ := filepath.Abs(file)
		abs, _ = filepath.EvalSymlinks(abs)
		found = append(found, ev.byPath[abs]...)
	}
	// Another user's word counts only for that user's own files.
	trusted := found[:0]
	for _, i := range found {
		if owner := ev.Records[i].owner; owner == os.Geteuid() || owner == id.owner {
			trusted = append(trusted, i)
		}
	}
	return trusted
}

// Damage names, for each inode that other attempts have records of, the marks that would cancel them.
type Damage map[uint64][]string

// Damage is for Journal.Inherit. It includes attempts that seem to live, as one does for some minutes
// after it was killed on another machine.
func (ev *Evidence) Damage() Damage {
	damage := Damage{}
	for _, r := range ev.Records {
		if r.owner == os.Geteuid() && !slices.Contains(damage[r.file.ino], r.mark) {
			damage[r.file.ino] = append(damage[r.file.ino], r.mark)
		}
	}
	return damage
}

// contents is what an attempt's directory says.
type contents struct {
	owner    int
	live     bool
	records  []Record
	names    []string // the files that lexfs has made there
	problems []string
}

// survey visits every attempt in top, and returns the state that it could not read.
func survey(top *backing.Dir, visit func(*Attempt, contents)) (unreadable []string, err error) {
	entries, err := top.List(".")
	for _, e := range entries {
		job, ok := strings.CutPrefix(e.Name, jobPrefix)
		if !ok || e.Type != unix.S_IFDIR && e.Type != 0 {
			continue
		}
		attempts, err := anyonesAttempts(top, job)
		if err != nil {
			unreadable = append(unreadable, fmt.Sprintf("%s/%s: %v", top.Path(), e.Name, err))
		}
		for _, a := range attempts {
			c := a.read()
			unreadable = append(unreadable, c.problems...)
			visit(a, c)
			_ = a.Close() // it was only read
		}
	}
	return unreadable, err
}

func anyonesAttempts(top *backing.Dir, job string) ([]*Attempt, error) {
	jobDir, err := top.Sub(jobPrefix + job)
	if errors.Is(err, unix.ENOTDIR) {
		return nil, nil
	} else if err != nil {
		return nil, unlessGone(err)
	}
	defer jobDir.Close()
	return attemptsIn(top, jobDir, job)
}

// Records reads the attempt's own journals.
func (a *Attempt) Records() []Record { return a.read().records }

func (a *Attempt) read() (c contents) {
	problem := func(name string, err error) {
		if unlessGone(err) != nil {
			c.problems = append(c.problems, fmt.Sprintf("%s: %v", filepath.Join(a.Path(), name), err))
		}
	}
	st, err := a.dir.Stat(".")
	entries, listErr := a.dir.List(".")
	if err == nil {
		err = listErr
	}
	problem("", err)
	c.owner = int(st.Uid)
	emptied, journals := map[string]bool{}, 0
	for _, e := range entries { // in order, so the marks come before the journals
		switch number := e.Name[strings.LastIndexByte(e.Name, '.')+1:]; {
		case e.Name == emptiedPrefix+number:
			emptied[e.Name] = true
		case e.Name == journalPrefix+number:
			journals++
			problem(e.Name, a.readJournal(e.Name, st.Ino, emptied, &c))
		case e.Name != rendezvousName && !strings.HasPrefix(e.Name, draftPrefix):
			continue
		}
		c.names = append(c.names, e.Name)
	}
	if journals == 0 { // node 0 may be about to make the first
		c.live = time.Since(time.Unix(st.Mtim.Unix())) < lease
	}
	for i := range c.records {
		c.records[i].Live = c.live
	}
	return c
}

const maxJournal = 1 << 30

func (a *Attempt) readJournal(name string, dirIno uint64, emptied map[string]bool, c *contents) error {
	f, err := a.dir.Open(name, os.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	f.DropCache() // its writer may be on another node
	text, err := io.ReadAll(io.NewSectionReader(f, 0, maxJournal))
	if err != nil {
		return err
	}
	h, l, err := parseJournal(text)
	if err != nil {
		return err
	}
	c.live = c.live || !h.Closed && lives(h.Writer, f)
	for _, e := range l.entries() {
		mark := fmt.Sprintf("%s%d-%d", emptiedPrefix, e.ino, e.id)
		if emptied[mark] {
			continue
		}
		r := Record{
			Path: e.path, Backing: h.Backing, Cause: e.cause, Job: a.job, Node: h.Node, Kind: kinds[e.verb],
			file: identity{ino: e.ino, birth: e.birth}, mark: jobPrefix + a.job + "/" + a.Name + "/" + mark, owner: c.owner,
		}
		if h.Dir != dirIno {
			r.copied = filepath.Join(a.top.Path(), e.path)
		}
		c.records = append(c.records, r)
	}
	return nil
}

var kinds = map[string]Kind{verbBegin: InFlight, verbFail: Failed, verbInterrupt: Interrupted}
