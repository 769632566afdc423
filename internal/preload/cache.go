package preload

import (
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/site"
)

// cacheDir returns a directory that only this user can change: what lies there runs inside the user's jobs.
func cacheDir() (string, error) {
	dir, err := os.UserCacheDir()
	if err == nil {
		dir, err = makePrivate(filepath.Join(dir, "lexfs"))
	}
	// On another node the same temporary path is another directory, and anyone could have made that one.
	if err != nil && !severalNodes() {
		var second error
		if dir, second = makePrivate(temporaryCache()); second == nil {
			return dir, nil
		}
		err = errors.Join(err, second)
	}
	if err != nil {
		return "", fmt.Errorf("no safe place to keep it; set XDG_CACHE_HOME to a directory of your own that all nodes see: %w", err)
	}
	return dir, nil
}

func severalNodes() bool {
	launcher, err := site.Detect(os.Getenv, "", 0, 0)
	return err != nil || launcher != nil && launcher.Nodes != 1
}

func temporaryCache() string {
	return filepath.Join(os.TempDir(), fmt.Sprintf("lexfs-cache-%d", os.Geteuid()))
}

// NodeLocalWarning is what to tell the user about a path that is NodeLocal.
const NodeLocalWarning = "the interposer is in the temporary directory, because your cache directory is missing or open to " +
	"other users; for a job of several nodes, set XDG_CACHE_HOME to a directory of your own that they all see"

// NodeLocal tells whether Build had to put path in the temporary directory, which other nodes seldom see.
func NodeLocal(path string) bool {
	return filepath.Base(filepath.Dir(path)) == filepath.Base(temporaryCache())
}

// makePrivate creates dir, and returns its path without links if nobody else can replace what is in it.
func makePrivate(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return "", err
	}
	parent, err := filepath.EvalSymlinks(filepath.Dir(dir))
	if err != nil {
		return "", err
	}
	dir = filepath.Join(parent, filepath.Base(dir))
	if strings.ContainsAny(dir, " :$\n") {
		return "", fmt.Errorf("%q has a character that LD_PRELOAD cannot carry", dir)
	}
	if err := checkAncestors(dir); err != nil {
		return "", err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	if !private(dir, unix.S_IFDIR) || unix.Access(dir, unix.W_OK) != nil {
		return "", fmt.Errorf("%s is not a directory that you, and only you, can write to", dir)
	}
	var mount unix.Statfs_t
	if unix.Statfs(dir, &mount) == nil && mount.Flags&unix.ST_NOEXEC != 0 {
		return "", fmt.Errorf("%s is mounted noexec", dir)
	}
	return dir, nil
}

// checkAncestors walks down from the root, as far as other users can get.
func checkAncestors(dir string) error {
	me, above := uint32(os.Geteuid()), "/"
	for name := range strings.SplitSeq(filepath.Dir(dir), "/") {
		above = filepath.Join(above, name)
		var st unix.Stat_t
		if err := unix.Lstat(above, &st); err != nil {
			return fmt.Errorf("%s: %w", above, err)
		}
		open := st.Mode&0o002 != 0 || st.Mode&0o020 != 0 && !groupOfOne(above, st.Gid)
		if st.Uid != me && st.Uid != 0 || open && st.Mode&unix.S_ISVTX == 0 {
			return fmt.Errorf("other users can change %s", above)
		}
		if st.Uid == me && st.Mode&0o077 == 0 {
			break
		}
	}
	return nil
}

// groupOfOne tells whether the group bits of dir stand for this user alone, as they do where each user has
// a group of their own and umask 002. With an access list they stand for everyone on it.
func groupOfOne(dir string, gid uint32) bool {
	if _, err := unix.Getxattr(dir, "system.posix_acl_access", nil); err == nil {
		return false
	}
	me, err := user.LookupId(strconv.Itoa(os.Geteuid()))
	if err != nil {
		return false
	}
	group, err := user.LookupGroupId(strconv.Itoa(int(gid)))
	return err == nil && group.Gid == me.Gid && group.Name == me.Username
}

func private(path string, kind uint32) bool {
	var st unix.Stat_t
	return unix.Lstat(path, &st) == nil && st.Mode&unix.S_IFMT == kind && int(st.Uid) == os.Geteuid() && st.Mode&0o022 == 0
}

// intact tells whether path is this user's and was not cut short. An ELF file's section table comes last.
func intact(path string) bool {
	if !private(path, unix.S_IFREG) {
		return false
	}
	library, err := elf.Open(path)
	return err == nil && library.Close() == nil
}

// install gives a finished library its name in one step, so that builders need no lock.
func install(built, path string) error {
	f, err := os.Open(built)
	if err != nil {
		return err
	}
	if err := errors.Join(f.Chmod(0o755), f.Sync(), f.Close()); err != nil {
		return err
	}
	// Ranks on other nodes may have mapped the winner's copy, and on NFS replacing it would kill them.
	if os.Link(built, path) == nil || intact(path) {
		return nil
	}
	return os.Rename(built, path)
}
