package mounts

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Subtype follows "fuse." in the type of a lexfs mount.
const Subtype = "lexfs"

// Detach takes whatever is mounted at a resolved path out of the namespace.
func Detach(dir string) error { return tryDetach(dir, 5) }

func tryDetach(dir string, tries int) error {
	err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if errors.Is(err, unix.EPERM) {
		var program string
		if program, err = fusermount(); err == nil {
			helper := exec.Command(program, "-u", "-z", dir)
			out, failed := helper.CombinedOutput()
			if helper.ProcessState != nil && !helper.ProcessState.Exited() && tries > 1 {
				// A scheduler signals every process of a job, the helper too.
				if _, ok := ID(dir); !ok {
					return nil
				}
				return tryDetach(dir, tries-1)
			}
			if failed != nil {
				err = fmt.Errorf("%w: %s", failed, strings.TrimSpace(string(out)))
			}
		}
	}
	if err != nil {
		return fmt.Errorf("cannot unmount %s: %w", dir, err)
	}
	return nil
}

func fusermount() (string, error) {
	for _, name := range []string{"fusermount3", "/bin/fusermount3", "fusermount", "/bin/fusermount"} {
		if program, err := exec.LookPath(name); err == nil {
			return program, nil
		}
	}
	return "", errors.New("fusermount3 is not installed (the package is usually fuse3)")
}

// ID returns the id of the topmost mount at a resolved path, and whether lexfs made it.
func ID(dir string) (id int, lexfs bool) {
	all, _ := mountinfo.GetMounts(nil) // without /proc nothing could have been mounted
	for _, m := range all {
		if m.Mountpoint == dir {
			id, lexfs = m.ID, m.FSType == mountType
		}
	}
	return id, lexfs
}

// Diagnose names the likely cause of a failure to mount, since fusermount3 gives only an exit status.
func Diagnose(err error) string {
	if denied := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); denied != nil {
		return "FUSE is not available: /dev/fuse: " + denied.Error()
	}
	if _, missing := fusermount(); missing != nil {
		return missing.Error()
	}
	return strings.TrimSpace(err.Error())
}
