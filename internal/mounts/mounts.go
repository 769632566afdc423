// Package mounts finds lexfs mounts without touching them, removes dead ones, and prepares the directories
// that a job mounts over.
package mounts

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/site"
)

const mountType = "fuse." + Subtype

// NodeMark stands for a node's index in a path.
const NodeMark = "{node}"

// ForNode fills in NodeMark.
func ForNode(pattern string, node int) string {
	return strings.ReplaceAll(pattern, NodeMark, strconv.Itoa(node))
}

// Absolute starts a relative path from where the process really is. filepath.Abs would start from $PWD,
// and then get ".." wrong in a directory that was entered through a link.
func Absolute(name string) string {
	if dir, err := unix.Getwd(); err == nil && !filepath.IsAbs(name) {
		return dir + "/" + name
	}
	return name
}

// Resolve makes a path absolute and follows its links as far as it can: a dead mount answers nothing.
func Resolve(name string) string {
	links := 40
	return follow(Absolute(name), &links)
}

func follow(name string, links *int) string {
	if real, err := filepath.EvalSymlinks(name); err == nil {
		return real
	}
	dir, base := filepath.Split(strings.TrimRight(name, "/"))
	if dir == "" {
		return name
	}
	dir = follow(dir, links)
	name = filepath.Join(dir, base)
	target, err := os.Readlink(name)
	if *links--; err != nil || *links < 0 {
		return name
	}
	if !filepath.IsAbs(target) {
		target = dir + "/" + target
	}
	return follow(target, links)
}

// Within reports whether name is dir or lies under it.
func Within(name, dir string) bool {
	return name == dir || strings.HasPrefix(name, strings.TrimSuffix(dir, "/")+"/")
}

// Containing returns the lexfs mount in which a resolved path lies, without touching it.
func Containing(name string) (mountpoint string, ok bool) {
	all, _ := mountinfo.GetMounts(nil) // without /proc there is no lexfs mount either
	for _, m := range all {            // later mounts lie over earlier ones
		if Within(name, m.Mountpoint) && len(m.Mountpoint) >= len(mountpoint) {
			mountpoint, ok = m.Mountpoint, m.FSType == mountType
		}
	}
	return mountpoint, ok
}

// ExcludesRoot reports whether dir lies in a lexfs mount that only its user may enter.
func ExcludesRoot(dir string) bool {
	mountpoint, ok := Containing(Resolve(dir))
	all, _ := mountinfo.GetMounts(mountinfo.FSTypeFilter(mountType))
	return ok && !slices.ContainsFunc(all, func(m *mountinfo.Info) bool {
		return m.Mountpoint == mountpoint && strings.Contains(m.VFSOptions, "allow_other")
	})
}

// ClearStale removes the mounts that dead daemons have left over a path.
func ClearStale(name string, log zerolog.Logger) error {
	for {
		mountpoint, ok := Containing(Resolve(name))
		if !ok || !Stale(mountpoint) {
			return nil
		}
		log.Warn().Str("mountpoint", mountpoint).Msg("removing the mount of a dead daemon; `lexfs check` names the files that it left incomplete")
		if err := Detach(mountpoint); err != nil {
			if again, ok := Containing(mountpoint); ok && again == mountpoint && Stale(mountpoint) {
				return exit.Errorf(exit.Unable, "cannot remove the dead mount at %s: %w; try `fusermount3 -uz` on it", mountpoint, err)
			}
		}
	}
}

// Uncover makes sure that no lexfs mount hides a directory: it removes a dead daemon's mount, and refuses
// a live one's. Its errors call the directory by its role.
func Uncover(role, dir string, log zerolog.Logger) error {
	if err := ClearStale(dir, log); err != nil {
		return err
	}
	if mountpoint, ok := Containing(Resolve(dir)); ok {
		return exit.Errorf(exit.Unable, "%s %s is in use: a running job has mounted lexfs at %s; wait for it to end, or choose another directory",
			role, dir, mountpoint)
	}
	return isDir(role, dir)
}

func isDir(role, dir string) error {
	info, err := os.Stat(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return exit.Errorf(exit.Usage, "%s %s does not exist on %s: create it first", role, dir, site.Hostname())
	case err != nil:
		return exit.Errorf(exit.Unable, "%s: %w", role, err)
	case !info.IsDir():
		return exit.Errorf(exit.Usage, "%s %s is not a directory", role, dir)
	}
	return nil
}

// OpenDir opens a directory that Uncover accepts.
func OpenDir(role, dir string, o backing.Options, log zerolog.Logger) (*backing.Dir, error) {
	if err := Uncover(role, dir, log); err != nil {
		return nil, err
	}
	d, err := backing.OpenDir(Resolve(dir), o)
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "%s: %w", role, err)
	}
	return d, nil
}

// MakeMountpoint makes a directory and its parents. It returns a function that removes those that it made,
// if they are empty.
func MakeMountpoint(dir string) (remove func(), err error) {
	var made []string
	for d := dir; ; d = filepath.Dir(d) {
		if _, err := os.Lstat(d); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		made = append(made, d)
	}
	remove = func() {
		for _, d := range made {
			_ = os.Remove(d) // another node's mount point may still be in it
		}
	}
	if len(made) > 0 {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return remove, exit.Errorf(exit.Unable, "cannot make the mount point: %w; choose another with --mountpoint", err)
		}
	}
	return remove, nil
}

// CheckFUSE opens /dev/fuse, so that a node without it fails before it waits for the whole job.
func CheckFUSE() error {
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		return exit.Errorf(exit.Unable, "FUSE cannot be used on %s: %w; `lexfs doctor` says what to ask of the administrator", site.Hostname(), err)
	}
	return device.Close()
}

// Stale reports whether mountpoint is a FUSE mount whose daemon has died.
func Stale(mountpoint string) bool {
	// The kernel may answer stat from its cache, but never statfs.
	err := unix.Statfs(mountpoint, new(unix.Statfs_t))
	return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
}
