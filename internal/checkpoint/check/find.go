package check

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/exit"
)

// A checker has each path surveyed by whoever can see its hidden neighbours.
type checker struct {
	Options
	mounts mounts
	warned sync.Map
}

func newChecker(o Options) (c *checker, err error) {
	if o.State != "" {
		if _, err := os.ReadDir(o.State); err != nil {
			return nil, exit.Errorf(exit.Usage, "--state: %w", err)
		}
		if o.State, err = resolve(o.State); err != nil {
			return nil, err
		}
	}
	return &checker{Options: o, mounts: readMounts()}, nil
}

// mounts tells, for each mount point, whether what is on top there is lexfs.
type mounts map[string]bool

func readMounts() mounts {
	table, _ := mountinfo.GetMounts(nil) // lexfs cannot be mounted where there is no /proc
	m := mounts{}
	for _, mount := range table {
		m[mount.Mountpoint] = mount.FSType == "fuse.lexfs"
	}
	return m
}

// holding returns the lexfs mount point that a path lies in.
func (m mounts) holding(path string) (string, bool) {
	for {
		if ours, ok := m[path]; ok || path == "/" {
			return path, ours
		}
		path = filepath.Dir(path)
	}
}

// resolve returns an absolute path without links. Its last element need not exist.
func resolve(path string) (string, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if gone(err) {
		resolved, err = filepath.EvalSymlinks(filepath.Dir(path))
		resolved = filepath.Join(resolved, filepath.Base(path))
	}
	if err != nil || filepath.IsAbs(resolved) {
		return resolved, err
	}
	here, err := unix.Getwd() // os.Getwd may answer with a link
	return filepath.Join(here, resolved), err
}

func within(dir, path string) (string, bool) {
	rel, err := filepath.Rel(dir, path)
	return rel, err == nil && filepath.IsLocal(rel)
}

func unreachable(err error) error {
	switch {
	case errors.Is(err, unix.ENOTCONN):
		return exit.Errorf(exit.Unable, "%w: a dead daemon's mount lies over it; remove that with lexfs unmount and check again", err)
	case gone(err) || errors.Is(err, unix.ENOTDIR):
		return exit.Errorf(exit.Usage, "%w", err)
	}
	return exit.Errorf(exit.Unable, "%w", err)
}

// find surveys paths. The findings are sorted by their paths, which begin as the user typed them.
func (c *checker) find(paths []string) (found []finding, missing []string, err error) {
	type group struct {
		request
		typed []string
	}
	groups := map[string]*group{} // by the directory that the names are relative to
	for _, typed := range paths {
		path, err := resolve(typed)
		if gone(err) {
			missing = append(missing, typed)
			continue
		} else if err != nil {
			return nil, nil, unreachable(fmt.Errorf("%s: %w", typed, err))
		}
		top, mounted := c.mounts.holding(path)
		if !mounted {
			top = filepath.Dir(path)
		}
		if groups[top] == nil {
			groups[top] = &group{request: request{State: c.State}}
		}
		name, _ := within(top, path)
		groups[top].Names, groups[top].typed = append(groups[top].Names, name), append(groups[top].typed, typed)
	}
	for _, top := range slices.Sorted(maps.Keys(groups)) {
		g := groups[top]
		r, err := c.survey(top, g.request)
		if err != nil {
			return nil, nil, unreachable(fmt.Errorf("%s: %w", g.typed[0], err))
		}
		for _, warning := range r.Warnings {
			if _, before := c.warned.LoadOrStore(warning, true); !before {
				c.Log.Warn().Msg(warning)
			}
		}
		for i, a := range r.Answers {
			if a.Missing {
				missing = append(missing, g.typed[i])
			}
			asTyped := func(name string) string {
				switch rel, ok := within(g.Names[i], name); {
				case !ok && filepath.Base(g.typed[i]) == filepath.Base(g.Names[i]): // a description stands for its file
					return strings.TrimSuffix(g.typed[i], description.Suffix)
				case !ok:
					return filepath.Join(top, name)
				case rel == ".":
					return g.typed[i]
				case g.typed[i] == ".":
					return rel
				default: // not filepath.Join, which would change the meaning of link/..
					return strings.TrimSuffix(g.typed[i], "/") + "/" + rel
				}
			}
			for _, f := range a.Findings {
				f.File.Path = asTyped(f.File.Path)
				found = append(found, f)
			}
			for _, mount := range a.Mounts {
				more, _, err := c.find([]string{asTyped(mount)})
				if err != nil {
					return nil, nil, err
				}
				found = append(found, more...)
			}
		}
	}
	slices.SortStableFunc(found, func(a, b finding) int { return strings.Compare(a.File.Path, b.File.Path) })
	return slices.CompactFunc(found, func(a, b finding) bool { return a.File.Path == b.File.Path && a.Inode == b.Inode }), missing, nil
}

func (c *checker) survey(top string, req request) (r reply, err error) {
	if _, mounted := c.mounts.holding(top); !mounted {
		dir, err := backing.OpenDir(top, backing.Options{})
		if err != nil {
			return r, err
		}
		defer dir.Close()
		return survey(dir, nil, c.mounts, req)
	}
	if c.Ask == nil {
		return r, fmt.Errorf("it leads into the lexfs mount %s", top)
	}
	var question bytes.Buffer
	if err := gob.NewEncoder(&question).Encode(req); err != nil {
		return r, err
	}
	text, err := c.Ask(top, question.Bytes())
	if err == nil {
		err = gob.NewDecoder(bytes.NewReader(text)).Decode(&r)
	}
	return r, err
}

// Answer is a daemon's side of Options.Ask. State is where its job keeps its state, or nil for the backing.
func Answer(files, state *backing.Dir, question []byte) ([]byte, error) {
	var req request
	if err := gob.NewDecoder(bytes.NewReader(question)).Decode(&req); err != nil {
		return nil, err
	}
	r, err := survey(files, state, readMounts(), req)
	if err != nil {
		return nil, err
	}
	for i := range r.Answers {
		r.Answers[i].Mounts = nil // a mount never shows another
	}
	var text bytes.Buffer
	err = gob.NewEncoder(&text).Encode(r)
	return text.Bytes(), err
}
