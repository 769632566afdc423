package faults

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// oldFile makes a whole file from before the job.
func oldFile(t *testing.T, path string, age time.Duration) {
	t.Helper()
	then := time.Now().Add(-age)
	must(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, pattern(1, 0, span), 0o644), os.Chtimes(path, then, then))
}

func wantLatest(t *testing.T, dir, glob, want string) {
	t.Helper()
	if r := jobtest.Lexfs(t, "check", dir, "--latest", glob); r.Code != 0 || r.Stdout != filepath.Join(dir, want)+"\n" {
		t.Errorf("the latest of %s is %q, want %s: %s", glob, r.Stdout, want, r.Stderr)
	}
}

func TestAFileIsInFlightUntilItsWritersClose(t *testing.T) {
	t.Parallel()
	j := jobtest.Start(t, options(2))
	r := newRank(t)
	cases := map[string]struct {
		exists, inFlight bool
		flags            int // of the first rank's open
		do               func(first, second file) error
	}{
		"created":   {false, true, 0, func(_, _ file) error { return nil }},
		"emptied":   {true, true, os.O_TRUNC, func(_, _ file) error { return nil }},
		"truncated": {true, true, 0, func(f, _ file) error { return errors.Join(f.truncate(100), f.sync()) }},
		"written":   {true, true, 0, func(f, _ file) error { return errors.Join(f.write(2, 0, 100), f.sync()) }},
		"half":      {false, true, 0, func(f, _ file) error { return errors.Join(f.write(2, 0, span/2), f.sync(), f.close()) }},
		"opened":    {true, false, 0, func(f, g file) error { return errors.Join(f.read(1, 0, span), g.sync()) }},
		"closed": {false, false, 0, func(f, g file) error {
			return errors.Join(f.write(2, 0, span), f.close(), g.sync(), g.close())
		}},
	}
	want := map[string]string{}
	for name, c := range cases {
		if oldFile(t, j.Backing+"/"+name+".1", time.Hour); c.exists {
			oldFile(t, j.Backing+"/"+name+".2", time.Minute)
		}
		must(t, c.do(r.open(j.Path(0, name+".2"), c.flags), r.open(j.Path(1, name+".2"))))
		if c.inFlight {
			want[name+".2"] = "incomplete"
		}
	}
	// The kernel tells a daemon of the last close only after it has returned.
	jobtest.Eventually(t, "the closed file to leave the journal", func() bool { return suspects(t, j.Backing)["closed.2"] == "" })
	killAll(j)

	wantSuspects(t, j.Backing, want)
	for name, c := range cases {
		wantLatest(t, j.Backing, name+".*", name+map[bool]string{true: ".1", false: ".2"}[c.inFlight])
	}
}

// A child's copy of the descriptor holds back the kernel's release for as long as the test likes.
func TestASyncedFileIsWholeWhenItsWritersLastCloseReturns(t *testing.T) {
	t.Parallel()
	j := jobtest.Start(t, options(2))
	f, err := os.Create(j.Path(1, "f"))
	must(t, err)
	defer f.Close()
	child := exec.Command("sleep", "1000")
	child.ExtraFiles = []*os.File{f}
	defer jobtest.Spawn(t, child).Signal(syscall.SIGKILL)
	duplicate, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	must(t, err)
	_, err = f.WriteString("whole")
	must(t, err, f.Sync(), unix.Close(duplicate))
	wantSuspects(t, j.Backing, map[string]string{"f": "incomplete"})
	must(t, f.Close())
	killAll(j)
	wantSuspects(t, j.Backing, nil)
}

// A file is made before the journal can name it.
func TestAnEmptyFileWithNoRecordIsNotTheLatest(t *testing.T) {
	t.Parallel()
	for _, fault := range []string{"the disk is full", "the daemons die"} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			backing := newFlaky(t)
			oldFile(t, backing.under+"/step1/u", time.Hour)
			must(t, os.Mkdir(backing.under+"/step2", 0o755))
			o := options(2)
			o.Backing = []string{backing.mount}
			j, r := jobtest.Start(t, o), newRank(t)

			reached, dead := make(chan struct{}), make(chan struct{})
			reach, die := sync.OnceFunc(func() { close(reached) }), sync.OnceFunc(func() { close(dead) })
			defer die()
			backing.set(func(op, name string) syscall.Errno {
				if op != "write" || !strings.HasPrefix(name, ".lexfs-") {
					return 0
				}
				if reach(); fault == "the daemons die" {
					<-dead
				}
				return unix.ENOSPC
			})
			written := later(func() error {
				f, err := r.tryOpen(j.Path(0, "step2/u"), os.O_WRONLY|os.O_CREATE)
				if err != nil {
					return err
				}
				return errors.Join(f.write(2, 0, span), f.close())
			})
			if fault == "the disk is full" {
				wantErr(t, "writing the file", <-written, unix.ENOSPC)
				wantExit(t, j.End()[0], 1, "step2/u")
			} else {
				select {
				case <-reached:
				case err := <-written:
					t.Fatalf("the file was written with no record: %v", err)
				}
				for _, d := range j.Daemons {
					d.Signal(syscall.SIGKILL)
				}
				die() // a daemon cannot end while the backing holds its call
				j.Wait()
				t.Logf("the writer ended with: %v", <-written)
			}

			wantBytes(t, backing.under+"/step2/u", 0, 0)
			wantLatest(t, backing.under, "step*/u", "step1/u")
			wantLatest(t, backing.under, "step*/", "step1")
		})
	}
}
