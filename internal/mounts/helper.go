package mounts

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// helperVersion is that of fusermount, as major, minor and patch numbers. It is all zeros if that does not tell.
var helperVersion = sync.OnceValue(func() []int {
	v := make([]int, 3)
	if program, err := fusermount(); err == nil {
		out, _ := exec.Command(program, "-V").Output()
		_, number, _ := strings.Cut(string(out), ":")
		_, _ = fmt.Sscanf(strings.TrimSpace(number), "%d.%d.%d", &v[0], &v[1], &v[2])
	}
	return v
})

// HelperOptions are the mount options that this machine's fusermount needs. That of FUSE 2 refuses a directory
// with files in it unless it is given one, which later ones and the kernel refuse in turn.
func HelperOptions() []string {
	if os.Geteuid() != 0 && helperVersion()[0] == 2 {
		return []string{"nonempty"}
	}
	return nil
}

// TryHelper reports why fusermount3 could not mount over dir, or could not unmount from it again.
//
// The helper does both as root. It refuses some filesystems, and a server that squashes root keeps it out of
// private directories, in which case it may leave a mount that nobody can remove. No call tells whether root is
// squashed. So this mounts over an empty directory inside dir, which is private if dir or the way to it is:
// a helper that is kept out then fails before it has mounted anything.
func TryHelper(dir string) error {
	if os.Geteuid() == 0 {
		return nil // root needs no helper
	}
	program, err := fusermount()
	if err != nil {
		return err
	}
	var st unix.Stat_t
	switch err := cmp.Or(unix.Stat(dir, &st), unix.Access(dir, unix.W_OK)); {
	case err != nil:
		return fmt.Errorf("fusermount3 mounts only over a directory that you can write: %w", err)
	case st.Mode&unix.S_ISVTX != 0 && int(st.Uid) != os.Geteuid():
		return errors.New("fusermount3 does not mount over a sticky directory that is not yours")
	}
	trial, err := os.MkdirTemp(dir, ".lexfs.trial-")
	if err != nil {
		return nil // the filesystem may be full, and the real mount can still succeed
	}
	defer removeEvenIfMounted(trial)()
	private := closedToOthers(dir, st.Dev)
	if !private {
		_ = os.Chmod(trial, 0o755) // failing errs on the safe side
	}
	if err = mountUnserved(program, trial); err == nil {
		err = Detach(trial)
	}
	if err == nil {
		return nil
	}
	cause := strings.Join(strings.Fields(strings.ReplaceAll(err.Error(), trial, dir)), " ")
	if private && strings.Contains(strings.ToLower(cause), "permission denied") {
		cause += " (the directory is private, and its filesystem probably squashes root)"
	}
	return errors.New(cause)
}

// closedToOthers reports whether a squashed root would be kept out of dir. Since 3.17.1 the helper follows the
// way there as the user, and only dir itself matters.
func closedToOthers(dir string, device uint64) bool {
	for ; ; dir = filepath.Dir(dir) {
		var st unix.Stat_t
		if unix.Stat(dir, &st) != nil || st.Dev != device {
			return false
		}
		if closed := st.Mode&unix.S_IXOTH == 0; closed || dir == "/" || slices.Compare(helperVersion(), []int{3, 17, 1}) >= 0 {
			return closed
		}
	}
}

// mountUnserved mounts and drops the FUSE descriptor, so that calls in the mount fail and never wait.
func mountUnserved(program, dir string) error {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(ends[0])
	theirs := os.NewFile(uintptr(ends[1]), "socket")
	defer theirs.Close()
	helper := exec.Command(program, dir, "-o", "fsname="+Subtype+",subtype="+Subtype)
	helper.Env, helper.ExtraFiles = []string{"_FUSE_COMMFD=3"}, []*os.File{theirs}
	if out, err := helper.CombinedOutput(); err != nil {
		return errors.New(cmp.Or(strings.TrimSpace(string(out)), program+": "+err.Error()))
	}
	return nil
}

// removeEvenIfMounted returns a function that removes an empty directory. Where the kernel allows it, that is
// done from a mount namespace made now, in which the directory will never be a mount point. The kernel then
// takes away any mount that the helper has left on it.
func removeEvenIfMounted(dir string) (remove func()) {
	remover := exec.Command("/bin/sh", "-c", `read _; rmdir "$0" 2>/dev/null`, dir)
	remover.SysProcAttr = NewNamespace()
	remover.SysProcAttr.Cloneflags, remover.SysProcAttr.Unshareflags = unix.CLONE_NEWUSER, unix.CLONE_NEWNS // this way no mount propagates to it
	input, err := remover.StdinPipe()
	if err == nil {
		err = remover.Start()
	}
	return func() {
		if err == nil {
			_, _ = input.Close(), remover.Wait() // the call below is the second try
		}
		_ = os.Remove(dir)
	}
}

// NewNamespace starts a process in a user and mount namespace of its own, where it keeps its user and group.
func NewNamespace() *syscall.SysProcAttr {
	uid, gid := os.Geteuid(), os.Getegid()
	return &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}},
	}
}

// Alternative names the one flag of `lexfs run` to add where neither the helper nor a namespace will do.
func Alternative() string {
	if dir, err := os.MkdirTemp("/tmp", "lexfs-"); err == nil {
		defer os.Remove(dir)
		if TryHelper(dir) == nil {
			return fmt.Sprintf("mount on a local disk with --mountpoint /tmp/lexfs-%d, and have the job use $LEXFS_DIR", os.Geteuid())
		}
	}
	return "add --fallback direct to run without lexfs, and ask the administrators for a setuid fusermount3"
}
