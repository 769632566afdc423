package state

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
)

// orphanAge is how long a partial file of no known job must lie untouched: its job may be alive and keep
// its state elsewhere.
const orphanAge = 24 * time.Hour

// convertTag marks the files of `lexfs convert`, which keeps no state and never pauses.
var convertTag = partial.Tag("convert")

// Sweep is what Clean did, or would do.
type Sweep struct {
	Removed []string `json:"removed"`
	Freed   int64    `json:"freed_bytes"`
	Kept    []Kept   `json:"kept"`
}

// Kept is something that Clean left, and why.
type Kept struct {
	Path   string `json:"path"`
	Reason string `json:"reason"`
}

type sweeper struct {
	Sweep
	files    *backing.Dir
	dryRun   bool
	device   uint64
	partials []string
	tops     []string        // the directories that hold state
	live     map[string]bool // by partial.Tag, for every job found
	spared   map[string]bool // by partial.Tag, the jobs whose partial files stay
	unseen   bool            // part of the tree could not be listed
	errs     []error
}

// Clean removes the state and the partial files of this user's dead jobs in and below a directory, and the
// state in elsewhere, if given. It keeps the records of damaged files that still exist.
func Clean(dir, elsewhere string, dryRun bool) (Sweep, error) {
	files, err := backing.OpenDir(dir, backing.Options{})
	if err != nil {
		return Sweep{}, err
	}
	defer files.Close()
	st, err := files.Stat(".")
	if err != nil {
		return Sweep{}, err
	}
	s := &sweeper{files: files, dryRun: dryRun, device: st.Dev, live: map[string]bool{}, spared: map[string]bool{}}
	s.Removed, s.Kept = []string{}, []Kept{}

	// The files are listed before the jobs are judged, so that a job which starts meanwhile loses nothing.
	s.walk(".", s.noteHidden)
	if elsewhere, err = filepath.EvalSymlinks(elsewhere); err == nil && elsewhere != "." && !slices.Contains(s.tops, elsewhere) {
		s.tops = append(s.tops, elsewhere)
	}
	dead := s.judge()
	for _, name := range s.partials {
		s.sweepPartial(name)
	}
	damaged := s.stillDamaged(dead)
	for _, top := range s.tops {
		s.sweepState(top, dead, damaged)
	}
	return s.Sweep, errors.Join(s.errs...)
}

// walk follows no link and enters no other filesystem and no hidden directory.
func (s *sweeper) walk(dir string, visit func(name string, isDir bool)) {
	entries, err := s.files.List(dir)
	if unlessGone(err) != nil {
		s.unseen = true
	}
	for _, e := range entries {
		name, kind := path.Join(dir, e.Name), e.Type
		if kind == unix.S_IFDIR || kind == 0 {
			st, err := s.files.Stat(name)
			if err != nil || st.Dev != s.device {
				continue
			}
			kind = st.Mode & unix.S_IFMT
		}
		if kind == unix.S_IFDIR || kind == unix.S_IFREG {
			visit(name, kind == unix.S_IFDIR)
		}
		if kind == unix.S_IFDIR && !strings.HasPrefix(e.Name, jobPrefix) {
			s.walk(name, visit)
		}
	}
}

func (s *sweeper) full(name string) string { return filepath.Join(s.files.Path(), name) }

func (s *sweeper) keep(name, format string, args ...any) {
	s.Kept = append(s.Kept, Kept{name, fmt.Sprintf(format, args...)})
}

func (s *sweeper) noteHidden(name string, isDir bool) {
	if _, _, ok := partial.Parse(path.Base(name)); ok && !isDir {
		s.partials = append(s.partials, name)
	}
	if isDir && strings.HasPrefix(path.Base(name), jobPrefix) && !slices.Contains(s.tops, s.full(path.Dir(name))) {
		s.tops = append(s.tops, s.full(path.Dir(name)))
	}
}

func surveyPath(top string, visit func(*Attempt, contents)) (unreadable []string) {
	dir, err := backing.OpenDir(top, backing.Options{})
	if err == nil {
		defer dir.Close()
		unreadable, _ = survey(dir, visit) // a directory that cannot be listed shows no jobs
	}
	return unreadable
}

// judge finds out which jobs live, and returns the records of the dead attempts by their paths.
func (s *sweeper) judge() map[string][]Record {
	note := func(a *Attempt, c contents) {
		if tag := partial.Tag(a.job); c.owner == os.Geteuid() {
			s.live[tag] = s.live[tag] || c.live || len(c.problems) > 0
		}
	}
	for above := s.files.Path(); above != "/"; {
		above = filepath.Dir(above)
		surveyPath(above, note)
	}
	dead := map[string][]Record{}
	for _, top := range s.tops {
		unreadable := surveyPath(top, func(a *Attempt, c contents) {
			note(a, c)
			switch {
			case c.owner != os.Geteuid():
				s.keep(a.Path(), "it belongs to user %d", c.owner)
			case c.live:
				s.keep(a.Path(), "job %s is running, or ran on another machine within the last %.0f minutes", a.job, lease.Minutes())
			case len(c.problems) == 0:
				dead[a.Path()] = c.records
			}
		})
		for _, problem := range unreadable {
			name, reason, _ := strings.Cut(problem, ": ")
			s.keep(name, "it cannot be read: %s", reason)
		}
	}
	return dead
}

func (s *sweeper) sweepPartial(name string) {
	st, err := s.files.Stat(name)
	if err != nil {
		return // published meanwhile
	}
	tag, _, _ := partial.Parse(path.Base(name))
	age := time.Since(time.Unix(st.Ctim.Unix()))
	live, known := s.live[tag]
	if tag == convertTag {
		live, known = live || age < lease, true
	}
	switch {
	case int(st.Uid) != os.Geteuid():
		s.keep(s.full(name), "it belongs to user %d", st.Uid)
	case live:
		s.spared[tag] = true
		s.keep(s.full(name), "its job is running, or was a moment ago")
	case !known && age < orphanAge:
		s.keep(s.full(name), "it is less than a day old and its job's state is not here; give --state if the job did")
	default:
		if !s.dryRun {
			err = unlessGone(s.files.Unlink(name))
		}
		if s.errs = append(s.errs, err); err == nil {
			s.Removed = append(s.Removed, s.full(name))
			s.Freed += st.Blocks * 512
		}
	}
}

// stillDamaged returns, by the path of its attempt, one existing file that has a record.
func (s *sweeper) stillDamaged(dead map[string][]Record) map[string]string {
	var ev Evidence
	var attempts []string
	for attempt, records := range dead {
		ev.add(records)
		attempts = append(attempts, slices.Repeat([]string{attempt}, len(records))...)
	}
	damaged := map[string]string{}
	look := func(file string) {
		if !strings.HasPrefix(filepath.Base(file), jobPrefix) {
			for _, i := range ev.matching(file) {
				damaged[attempts[i]] = file
			}
		}
	}
	if len(ev.Records) > 0 {
		s.walk(".", func(name string, _ bool) { look(s.full(name)) })
	}
	for i, r := range ev.Records {
		// The state may be that of a backing outside this tree, or the file may lie where it cannot be seen.
		file := filepath.Join(r.Backing, r.Path)
		if _, err := os.Lstat(file); s.unseen && unlessGone(err) != nil {
			damaged[attempts[i]] = file
		}
		look(file)
	}
	return damaged
}

func (s *sweeper) sweepState(top string, dead map[string][]Record, damaged map[string]string) {
	surveyPath(top, func(a *Attempt, c contents) {
		if _, ok := dead[a.Path()]; !ok || c.live {
			return
		}
		if file, ok := damaged[a.Path()]; ok {
			s.keep(a.Path(), "it records that %s may be damaged; remove or rewrite that file first", file)
			if !s.dryRun {
				a.Withdraw()
			}
			return
		}
		if s.spared[partial.Tag(a.job)] {
			s.keep(a.Path(), "its partial files cannot be told from those of the running job %s", a.job)
			return
		}
		var err error
		if !s.dryRun {
			err = a.erase(c.names)
		}
		if s.errs = append(s.errs, err); err == nil {
			s.Removed = append(s.Removed, a.Path())
		}
	})
}

// erase removes only files that lexfs has made: another user who can write to the backing can give any of
// this user's directories the name of a job's.
func (a *Attempt) erase(names []string) error {
	for _, name := range slices.Backward(names) { // the journals go before the marks that cancel them
		if err := unlessGone(a.dir.Unlink(name)); err != nil {
			return fmt.Errorf("%s: %w", a.Path(), err)
		}
	}
	if err := unlessGone(a.top.Rmdir(jobPrefix + a.job + "/" + a.Name)); err != nil {
		return fmt.Errorf("%s: %w", a.top.Path(), err)
	}
	_ = a.top.Rmdir(jobPrefix + a.job) // unless it holds other attempts
	return nil
}
