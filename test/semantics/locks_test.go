package semantics

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func lockRange(fd, cmd int, typ int16, start, length int64) error {
	return unix.FcntlFlock(uintptr(fd), cmd, &unix.Flock_t{Type: typ, Start: start, Len: length})
}

func try(f *os.File, typ int16, start, length int64) error {
	return lockRange(fd(f), unix.F_SETLK, typ, start, length)
}

// waitFor asks for the whole file, and checks that the request does not come back at once.
func waitFor(t *testing.T, f *os.File) <-chan error {
	t.Helper()
	outcome := make(chan error, 1)
	go func() { outcome <- lockRange(fd(f), unix.F_SETLKW, unix.F_WRLCK, 0, 0) }()
	select {
	case err := <-outcome:
		t.Fatalf("the request did not wait: %v", err)
	case <-time.After(100 * time.Millisecond):
	}
	return outcome
}

// countUnderLock is a shared file pointer: every node reads, increases and writes a counter under a lock.
func countUnderLock(t *testing.T, job *jobtest.Job, name string) {
	const rounds = 40
	together(t, len(job.Mounts), func(node int) error {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if node == 0 {
			defer storm()() // each interrupted wait is restarted by the kernel
		}
		f, err := os.OpenFile(job.Path(node, name), os.O_RDWR|os.O_CREATE, 0o644)
		for i := 0; i < rounds && err == nil; i++ {
			counter := make([]byte, 8)
			if err = lockRange(fd(f), unix.F_SETLKW, unix.F_WRLCK, 0, 8); err != nil {
				break
			}
			if _, err = f.ReadAt(counter, 0); err == nil || errors.Is(err, io.EOF) {
				_, err = f.WriteAt(binary.LittleEndian.AppendUint64(nil, binary.LittleEndian.Uint64(counter)+1), 0)
			}
			err = errors.Join(err, try(f, unix.F_UNLCK, 0, 8))
		}
		return errors.Join(err, f.Close())
	})
	fileHolds(t, job.Path(0, name), binary.LittleEndian.AppendUint64(nil, uint64(rounds*len(job.Mounts))))
}

func TestLocks(t *testing.T) {
	job := start(t, 3, "--rules", rulesFile(t, `passthrough = ["*.db"]`))
	pair := func(t *testing.T, name string) (a, b *os.File) {
		return create(t, job.Path(0, name)), create(t, job.Path(1, name))
	}
	t.Run("ranges", func(t *testing.T) {
		a, b := pair(t, "ranges")
		must(t, try(a, unix.F_WRLCK, 100, 0), try(a, unix.F_RDLCK, 0, 50), try(a, unix.F_UNLCK, 200, 10))
		must(t, try(b, unix.F_RDLCK, 0, 100), try(b, unix.F_WRLCK, 200, 10))
		refused(t, "over a reader", try(b, unix.F_WRLCK, 49, 1), unix.EAGAIN)
		refused(t, "far past the end", try(b, unix.F_RDLCK, math.MaxInt64-1, 1), unix.EAGAIN)
		found := unix.Flock_t{Type: unix.F_RDLCK, Start: 150, Len: 1}
		must(t, unix.FcntlFlock(b.Fd(), unix.F_GETLK, &found))
		if want := (unix.Flock_t{Type: unix.F_WRLCK, Start: 100, Len: 100}); found != want {
			t.Errorf("found %+v, want %+v", found, want)
		}
	})
	t.Run("they follow the file, not its name", func(t *testing.T) {
		a, _ := pair(t, "before")
		must(t, try(a, unix.F_WRLCK, 0, 0), os.Rename(job.Path(2, "before"), job.Path(2, "after")))
		refused(t, "under the new name", try(create(t, job.Path(1, "after")), unix.F_RDLCK, 0, 0), unix.EAGAIN)
		must(t, try(create(t, job.Path(1, "before")), unix.F_WRLCK, 0, 0))
	})
	t.Run("closing any descriptor drops them", func(t *testing.T) {
		a, b := pair(t, "closed")
		must(t, try(a, unix.F_WRLCK, 0, 0))
		waiter := waitFor(t, b)
		must(t, open(t, a.Name(), os.O_RDONLY).Close(), <-waiter)
	})
	t.Run("an open file's own last until its last close", func(t *testing.T) {
		a, b := pair(t, "ofd")
		must(t, lockRange(fd(a), unix.F_OFD_SETLK, unix.F_WRLCK, 0, 0), open(t, a.Name(), os.O_RDONLY).Close())
		waiter := waitFor(t, b)
		must(t, a.Close(), <-waiter)
	})
	t.Run("flock is free straight after close", func(t *testing.T) {
		for round := range 60 {
			f := create(t, job.Path(round/2%3, "h5"))
			must(t, unix.Flock(fd(f), unix.LOCK_EX|unix.LOCK_NB), f.Close())
		}
	})
	for _, kind := range []string{"fcntl", "flock"} {
		t.Run(kind+" and death", func(t *testing.T) {
			holder := child(t, kind, job.Path(0, kind), "ready")
			killed := child(t, kind, job.Path(1, kind), "open")
			heir := child(t, kind, job.Path(2, kind), "open")
			time.Sleep(100 * time.Millisecond)
			if killed.Stdout()+heir.Stdout() != "open\nopen\n" {
				t.Fatalf("the waiters printed %q and %q", killed.Stdout(), heir.Stdout())
			}
			kill(killed)
			kill(holder)
			awaitWord(t, heir, "ready")
			kill(heir)
			kill(child(t, kind, job.Path(0, kind), "ready"))
		})
	}
	t.Run("a signal ends a wait", func(t *testing.T) {
		jobtest.Need(t, "flock")
		a, b := pair(t, "timed")
		must(t, unix.Flock(fd(a), unix.LOCK_SH), unix.Flock(fd(b), unix.LOCK_SH|unix.LOCK_NB))
		shell(t, `flock --timeout 0.1 --conflict-exit-code 0 "$1" false`, job.Path(2, "timed"))
		must(t, unix.Flock(fd(a), unix.LOCK_UN), unix.Flock(fd(b), unix.LOCK_EX|unix.LOCK_NB))
	})
	t.Run("they carry data", func(t *testing.T) { countUnderLock(t, job, "counter") })
	t.Run("they carry a passthrough file's data", func(t *testing.T) { countUnderLock(t, job, "counter.db") })
}

// With two nodes the dead one is the holder, and for some of the files their home as well.
func TestDeadDaemonWakesLockWaiters(t *testing.T) {
	job := start(t, 2, "--peer-timeout", "3s")
	var waiters []<-chan error
	for _, name := range []string{"a", "b", "c", "d", "e"} {
		must(t, try(create(t, job.Path(1, name)), unix.F_WRLCK, 0, 0))
		waiters = append(waiters, waitFor(t, create(t, job.Path(0, name))))
	}
	kill(job.Daemons[1])
	for _, waiter := range waiters {
		refused(t, "a waiter", <-waiter, unix.EIO)
	}
	job.End()
}
