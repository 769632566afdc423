package semantics

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestRacingCreates(t *testing.T) {
	job := start(t, 4)
	t.Run("one exclusive create wins", func(t *testing.T) {
		for round := range 25 {
			name := fmt.Sprint("exclusive", round)
			var winners, winner atomic.Int32
			together(t, 8, func(i int) error {
				f, err := os.OpenFile(job.Path(i%4, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
				if errors.Is(err, unix.EEXIST) {
					return nil
				} else if err != nil {
					return err
				}
				winners.Add(1)
				winner.Store(int32(i))
				_, err = f.Write([]byte{byte(i)})
				return errors.Join(err, f.Close())
			})
			if winners.Load() != 1 {
				t.Fatalf("%d opens made %s", winners.Load(), name)
			}
			fileHolds(t, job.Path(round%4, name), []byte{byte(winner.Load())})
		}
	})
	t.Run("plain creates share one file", func(t *testing.T) {
		for round := range 25 {
			name := fmt.Sprint("shared", round)
			together(t, 8, func(i int) error {
				f, err := os.OpenFile(job.Path(i%4, name), os.O_WRONLY|os.O_CREATE, 0o644)
				if err != nil {
					return err
				}
				_, err = f.WriteAt([]byte{'0' + byte(i)}, int64(i))
				return errors.Join(err, f.Close())
			})
			fileHolds(t, filepath.Join(job.Backing, name), []byte("01234567"))
		}
	})
	t.Run("all create and all unlink", func(t *testing.T) {
		together(t, 8, func(i int) error {
			for range 50 {
				f, err := os.OpenFile(job.Path(i%4, "side"), os.O_RDWR|os.O_CREATE, 0o644)
				if err != nil {
					return err
				}
				if err := unix.Unlink(f.Name()); err != nil && !errors.Is(err, unix.ENOENT) {
					return err
				}
				_, err = f.WriteAt([]byte("counter"), 0)
				if err = errors.Join(err, f.Close()); err != nil {
					return err
				}
			}
			return nil
		})
	})
	t.Run("a name that is being replaced is never missing", func(t *testing.T) {
		must(t, os.WriteFile(job.Path(0, "current"), []byte("0000"), 0o644))
		together(t, 4, func(node int) error {
			for round := range 60 {
				if node == 0 {
					err := os.WriteFile(job.Path(0, "next"), []byte(strings.Repeat(fmt.Sprint(round%10), 4)), 0o644)
					if err = errors.Join(err, os.Rename(job.Path(0, "next"), job.Path(0, "current"))); err != nil {
						return err
					}
				} else if got, err := os.ReadFile(job.Path(node, "current")); err != nil || len(got) != 4 || got[0] != got[3] {
					return errors.Join(fmt.Errorf("read %q", got), err)
				}
			}
			return nil
		})
	})
}

func TestOpenFilesOutliveTheirNames(t *testing.T) {
	job := start(t, 3)
	changes := map[string]func(dir string) (left string, err error){
		"rename":           func(dir string) (string, error) { return "d/new", os.Rename(dir+"/d/file", dir+"/d/new") },
		"rename directory": func(dir string) (string, error) { return "e/file", os.Rename(dir+"/d", dir+"/e") },
		"unlink":           func(dir string) (string, error) { return "", os.Remove(dir + "/d/file") },
		"remove directory": func(dir string) (string, error) { return "", os.RemoveAll(dir + "/d") },
		"replace": func(dir string) (string, error) {
			return "", errors.Join(os.WriteFile(dir+"/other", nil, 0o644), os.Rename(dir+"/other", dir+"/d/file"))
		},
	}
	for name, change := range changes {
		for node := range 2 {
			t.Run(fmt.Sprint(name, " on node ", node), func(t *testing.T) {
				dir, want := fmt.Sprint(name, node), noise(1, 7*extent+5)
				path := dir + "/d/file"
				must(t, os.MkdirAll(job.Path(0, dir+"/d"), 0o755))
				writer, reader := create(t, job.Path(0, path)), open(t, job.Path(2, path), os.O_RDONLY)
				put(t, writer, 0, want[:100])
				left, err := change(job.Path(node, dir))
				must(t, err, os.MkdirAll(job.Path(node, dir+"/d"), 0o755), os.WriteFile(job.Path(node, path), []byte("newcomer"), 0o644))

				put(t, writer, 100, want[100:])
				want = want[:len(want)-2]
				must(t, writer.Truncate(int64(len(want))), writer.Chmod(0o600), writer.Sync())
				holds(t, reader, want)
				if st := stat(t, reader); st.Size != int64(len(want)) || st.Mode&0o777 != 0o600 || (st.Nlink == 0) != (left == "") {
					t.Errorf("size %d, mode %o, %d links", st.Size, st.Mode, st.Nlink)
				}
				// Whether or not a reopen works, it must not reach the file that has taken the name.
				if again, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", fd(reader)), os.O_RDONLY, 0); err == nil {
					holds(t, again, want)
					must(t, again.Close())
				}
				must(t, writer.Close(), reader.Close())
				fileHolds(t, filepath.Join(job.Backing, path), []byte("newcomer"))
				if left != "" {
					fileHolds(t, filepath.Join(job.Backing, dir, left), want)
				}
			})
		}
	}
}

func TestWorkingDirectoryFollowsARenameOnAnotherNode(t *testing.T) {
	job := start(t, 2)
	shell(t, `
		mkdir -p "$1/run/sub" && cd "$1/run/sub"
		test "$(/bin/pwd -P)" = "$1/run/sub"
		mv "$2/run" "$2/done" && mkdir -p "$2/run/sub"
		echo late > result
		test "$(ls)" = result && test "$(cat "$2/done/sub/result")" = late && test -z "$(ls "$2/run/sub")"`, job.Mounts...)
}

func TestRenameFlags(t *testing.T) {
	job := start(t, 2)
	a, b := create(t, job.Path(0, "a")), create(t, job.Path(0, "b"))
	rename := func(flags uint) error {
		return unix.Renameat2(unix.AT_FDCWD, job.Path(1, "a"), unix.AT_FDCWD, job.Path(1, "b"), flags)
	}
	refused(t, "RENAME_NOREPLACE", rename(unix.RENAME_NOREPLACE), unix.EEXIST)
	must(t, rename(unix.RENAME_EXCHANGE))
	put(t, a, 0, noise(1, 3*extent))
	put(t, b, 0, noise(2, 3*extent))
	fileHolds(t, job.Path(1, "b"), noise(1, 3*extent))
	fileHolds(t, job.Path(0, "a"), noise(2, 3*extent))
}

func TestAttributes(t *testing.T) {
	job := start(t, 2)
	t.Run("the caller's umask decides", func(t *testing.T) {
		got := shell(t, `
			for mask in 000 022 077; do umask $mask; : > "$1/f$mask"; mkdir "$1/d$mask"; mkfifo "$1/p$mask"; done
			stat -c %a "$2"/{f,d,p}{000,022,077} | xargs`, job.Mounts...)
		if want := "666 644 600 777 755 700 666 644 600\n"; got != want {
			t.Errorf("got modes %q, want %q", got, want)
		}
	})
	t.Run("a default ACL overrides it", func(t *testing.T) {
		must(t, os.Mkdir(job.Path(0, "project"), 0o755))
		const acl = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\x00\x00\x00\x00" + "\x04\x00\x07\x00\x00\x00\x00\x00" + " \x00\x00\x00\x00\x00\x00\x00" // u::rwx,g::rwx,o::---
		err := unix.Setxattr(job.Path(0, "project"), "system.posix_acl_default", []byte(acl), 0)
		if errors.Is(err, unix.ENOTSUP) {
			jobtest.Skip(t, "the temporary directory has no ACLs")
		}
		must(t, err)
		if got := shell(t, `: > "$1/f"; stat -c %a "$1/f"`, job.Path(1, "project")); got != "660\n" {
			t.Errorf("got mode %s", got)
		}
	})
	t.Run("a time that was set outlasts the flush", func(t *testing.T) {
		f := create(t, job.Path(0, "dated"))
		put(t, f, 0, noise(1, 2*extent+9))
		when := unix.Timespec{Sec: 1e9, Nsec: 5}
		must(t, unix.UtimesNano(job.Path(1, "dated"), []unix.Timespec{when, when}))
		if got := stat(t, f).Mtim; got != when {
			t.Errorf("while open: %v", got)
		}
		var st unix.Stat_t
		must(t, f.Close(), unix.Stat(filepath.Join(job.Backing, "dated"), &st))
		if st.Mtim != when {
			t.Errorf("in the backing: %v", st.Mtim)
		}
	})
	t.Run("extended attributes", func(t *testing.T) {
		f := create(t, job.Path(0, "tagged"))
		if errors.Is(unix.Setxattr(filepath.Join(job.Backing, "tagged"), "user.probe", nil, 0), unix.ENOTSUP) {
			jobtest.Skip(t, "the temporary directory has no extended attributes")
		}
		other, value := job.Path(1, "tagged"), make([]byte, 16)
		must(t, unix.Fsetxattr(fd(f), "user.step", []byte("forty"), unix.XATTR_CREATE))
		refused(t, "XATTR_CREATE", unix.Setxattr(other, "user.step", nil, unix.XATTR_CREATE), unix.EEXIST)
		_, err := unix.Getxattr(other, "user.step", value[:2])
		refused(t, "a short buffer", err, unix.ERANGE)
		n, err := unix.Getxattr(other, "user.step", value)
		must(t, err, unix.Removexattr(other, "user.step"), os.Remove(other))
		same(t, "the attribute", value[:n], []byte("forty"))
		_, err = unix.Fgetxattr(fd(f), "user.step", value)
		refused(t, "after removal", err, unix.ENODATA)
	})
	t.Run("statfs", func(t *testing.T) {
		var got, want unix.Statfs_t
		must(t, unix.Statfs(job.Mounts[1], &got), unix.Statfs(job.Backing, &want))
		if got.Type != unix.FUSE_SUPER_MAGIC || got.Blocks != want.Blocks || got.Namelen != want.Namelen {
			t.Errorf("got %+v over %+v", got, want)
		}
	})
}

var listing = jobtest.Names

func TestHiddenNames(t *testing.T) {
	backing := t.TempDir()
	inner := filepath.Join(backing, "sub", "mount")
	must(t, os.MkdirAll(inner, 0o755))
	job := jobtest.New(t, jobtest.Options{Nodes: 2, Backing: []string{backing}})
	job.Mounts[0] = inner
	t.Cleanup(func() { jobtest.ForceUnmount(inner) })
	job.StartNode(0)
	job.StartNode(1)
	job.AwaitMounts()
	defer job.Stop()

	if got := listing(t, inner); !slices.Equal(got, []string{"sub"}) || len(listing(t, inner+"/sub")) > 0 {
		t.Errorf("the mount shows %q, and in sub %q", got, listing(t, inner+"/sub"))
	}
	_, err := os.Stat(inner + "/sub/mount")
	refused(t, "the mount point", err, unix.ENOENT)
	_, err = os.Stat(job.Path(1, "sub/mount"))
	refused(t, "another filesystem", err, unix.EXDEV)
	refused(t, "moving the mount point", os.Rename(inner+"/sub", inner+"/moved"), unix.EBUSY)
	_, err = os.Stat(inner + "/.lexfs-test")
	refused(t, "the job's state", err, unix.ENOENT)
	refused(t, "a hidden file", os.WriteFile(inner+"/.lexfs-mine", nil, 0o644), unix.EPERM)
	refused(t, "a hidden directory", os.Mkdir(inner+"/.lexfs-test", 0o755), unix.EPERM)
}

func TestLimitOnOpenFiles(t *testing.T) {
	jobtest.Need(t, "prlimit")
	job := jobtest.Start(t, jobtest.Options{Prepare: func(_ int, cmd *exec.Cmd) {
		cmd.Path, _ = exec.LookPath("prlimit")
		cmd.Args = append([]string{"prlimit", "--nofile=200"}, cmd.Args...)
	}})
	var files []*os.File
	for i := range 100 {
		files = append(files, create(t, job.Path(0, fmt.Sprint(i))))
	}
	_, err := os.Create(job.Path(0, "extra"))
	refused(t, "one more", err, unix.ENFILE)
	_, err = os.Stat(job.Path(0, "extra"))
	refused(t, "the refused file", err, unix.ENOENT)
	for i, f := range files {
		put(t, f, 0, []byte{byte(i)})
	}
	if r := jobtest.Lexfs(t, "sync", job.Mounts[0]); r.Code != 0 {
		t.Errorf("sync at the limit: %s", r.Stderr)
	}
	fileHolds(t, filepath.Join(job.Backing, "99"), []byte{99})
	must(t, files[0].Close())
	jobtest.Eventually(t, "room for another file", func() bool { return os.WriteFile(job.Path(0, "extra"), nil, 0o644) == nil })
}
