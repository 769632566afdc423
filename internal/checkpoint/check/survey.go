package check

import (
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/state"
)

const (
	hiddenPrefix = ".lexfs-"
	statsAtOnce  = 16 // each is a round trip on a network filesystem
)

type request struct {
	Names []string
	State string
}

type reply struct {
	Answers  []answer // one for each name
	Warnings []string
}

type answer struct {
	Missing  bool
	Findings []finding
	Mounts   []string // lexfs mount points, which a survey does not enter
}

// A finding is a verdict, or with a description, a file that is still to be summed.
type finding struct {
	File      File
	Inode     uint64
	Described *description.Description
	Unseen    bool // the name cannot be looked at, so a second look would not help
}

type surveyor struct {
	top      *backing.Dir
	mounts   mounts
	evidence []*state.Evidence
	listings map[string][]backing.Entry // of the directories on the way to a name

	mu       sync.Mutex
	warnings []string
}

func survey(top, stateDir *backing.Dir, m mounts, req request) (r reply, err error) {
	s := &surveyor{top: top, mounts: m, listings: map[string][]backing.Entry{}}
	if req.State != "" {
		s.learn(state.Records(req.State))
	}
	if stateDir != nil && stateDir != top {
		s.learn(state.RecordsIn(stateDir))
	}
	// A job's backing directory may be any directory above.
	for dir := top.Path(); dir != "/"; {
		dir = filepath.Dir(dir)
		if _, mounted := m.holding(dir); !mounted {
			s.learn(state.Records(dir))
		}
	}
	for _, name := range req.Names {
		a, err := s.answer(name)
		if err != nil {
			return r, err
		}
		r.Answers = append(r.Answers, a)
	}
	r.Warnings = s.warnings
	return r, nil
}

func (s *surveyor) warn(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.warnings = append(s.warnings, fmt.Sprintf(format, args...))
}

func (s *surveyor) learn(ev *state.Evidence, err error) {
	if err != nil {
		if !errors.Is(err, unix.EACCES) { // many directories above a user's own can be entered and not listed
			s.warn("cannot look for jobs' records: %v", err)
		}
		return
	}
	for _, problem := range ev.Unreadable {
		s.warn("a job's records cannot be read, so files that it damaged may pass as good: %s", problem)
	}
	if len(ev.Records) > 0 {
		s.evidence = append(s.evidence, ev)
	}
}

// list returns a directory's entries, having read any jobs' state among them.
func (s *surveyor) list(dir string) ([]backing.Entry, error) {
	entries, err := s.top.List(dir)
	if slices.ContainsFunc(entries, func(e backing.Entry) bool { return strings.HasPrefix(e.Name, hiddenPrefix) }) {
		sub, err := s.top.Sub(dir)
		if err != nil {
			return nil, err
		}
		defer sub.Close()
		s.learn(state.RecordsIn(sub))
	}
	return entries, err
}

func (s *surveyor) answer(name string) (a answer, err error) {
	for dir := name; dir != "."; {
		dir = path.Dir(dir)
		if _, done := s.listings[dir]; done {
			break
		}
		if s.listings[dir], err = s.list(dir); err != nil && !errors.Is(err, unix.EACCES) && !gone(err) {
			return a, err
		}
	}
	st, err := s.top.Stat(name)
	switch {
	case gone(err):
		for _, e := range s.listings[path.Dir(name)] {
			if _, final, ok := partial.Parse(e.Name); ok && final == path.Base(name) {
				a.Findings = append(a.Findings, s.unpublished(path.Join(path.Dir(name), e.Name), name)...)
			}
		}
		a.Missing = len(a.Findings) == 0
	case err != nil:
		return a, err
	case st.Mode&unix.S_IFMT == unix.S_IFDIR:
		s.walk(name, &a)
	default:
		a.Findings, a.Missing = s.look(name, true), st.Mode&unix.S_IFMT != unix.S_IFREG
		if described, ok := strings.CutSuffix(name, description.Suffix); ok && len(a.Findings) == 0 {
			a.Findings = s.look(described, true)
		}
	}
	return a, nil
}

func (s *surveyor) walk(dir string, a *answer) {
	entries, err := s.list(dir)
	if err != nil && !gone(err) {
		a.Findings = append(a.Findings, finding{File: File{Path: dir}.judged(Unreadable, "%v", err), Unseen: true})
	}
	has := func(name string) bool {
		_, ok := slices.BinarySearchFunc(entries, name, func(e backing.Entry, name string) int { return strings.Compare(e.Name, name) })
		return ok
	}
	found, isDir := make([][]finding, len(entries)), make([]bool, len(entries))
	var stats errgroup.Group
	stats.SetLimit(statsAtOnce)
	for i, e := range entries {
		name := path.Join(dir, e.Name)
		if s.mounts[filepath.Join(s.top.Path(), name)] {
			a.Mounts = append(a.Mounts, name)
			continue
		}
		stats.Go(func() error {
			if _, final, ok := partial.Parse(e.Name); ok {
				shown := path.Join(dir, final)
				if has(final) {
					shown = name // the older file has a verdict of its own
				}
				found[i] = s.unpublished(name, shown)
			} else if !strings.HasPrefix(e.Name, hiddenPrefix) {
				if isDir[i] = s.isDir(name, e); !isDir[i] {
					found[i] = s.look(name, has(e.Name+description.Suffix))
				}
			}
			return nil
		})
	}
	_ = stats.Wait() // errors are verdicts
	a.Findings = append(a.Findings, slices.Concat(found...)...)
	for i, e := range entries {
		if isDir[i] {
			s.walk(path.Join(dir, e.Name), a)
		}
	}
}

func (s *surveyor) isDir(name string, e backing.Entry) bool {
	if e.Type != 0 {
		return e.Type == unix.S_IFDIR
	}
	st, err := s.top.Stat(name)
	return err == nil && st.Mode&unix.S_IFMT == unix.S_IFDIR
}
