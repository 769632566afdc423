package semantics

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestOldDescriptorsSeeOtherNodes(t *testing.T) {
	job := start(t, 3)
	files := []*os.File{create(t, job.Path(0, "file")), create(t, job.Path(1, "file")), create(t, job.Path(2, "file"))}
	var want []byte
	agree := func(after string) {
		t.Helper()
		for node, f := range files {
			end, err := f.Seek(0, io.SeekEnd)
			named, statErr := os.Stat(f.Name())
			must(t, err, statErr)
			if size := int64(len(want)); end != size || named.Size() != size || stat(t, f).Size != size {
				t.Fatalf("after %s node %d has end %d, stat %d and fstat %d, want %d", after, node, end, named.Size(), stat(t, f).Size, size)
			}
			holds(t, f, want)
		}
	}
	agree("create")
	want = noise(1, 3*extent+7)
	put(t, files[0], 0, want)
	agree("a write")
	copy(want[extent-50:], noise(2, 100))
	put(t, files[1], extent-50, noise(2, 100))
	agree("an overwrite")
	want = want[:extent+3]
	must(t, files[2].Truncate(extent+3))
	agree("shrinking")
	want = append(want, make([]byte, 2*extent)...)
	must(t, os.Truncate(job.Path(1, "file"), int64(len(want))))
	agree("growing")
	want = nil
	must(t, open(t, job.Path(2, "file"), os.O_WRONLY|os.O_TRUNC).Close())
	agree("O_TRUNC")
	want = append(make([]byte, extent), "tail"...)
	put(t, files[0], extent, []byte("tail"))
	must(t, files[1].Sync())
	agree("another node's fsync")
	fileHolds(t, filepath.Join(job.Backing, "file"), want)
}

func TestOutsideChangesAreSeenBetweenOpens(t *testing.T) {
	job := start(t, 2)
	for round := range byte(4) {
		want := noise(round, (4-int(round))*extent)
		must(t, os.WriteFile(filepath.Join(job.Backing, "input"), want, 0o644))
		fileHolds(t, job.Path(0, "input"), want)
		fileHolds(t, job.Path(1, "input"), want)
	}
}

func TestSparseFilesPast4GiB(t *testing.T) {
	job := start(t, 3)
	offsets := []int64{1<<32 - 5, 1<<33 + 1, 1 << 40}
	for node, off := range offsets {
		f := create(t, job.Path(node, "sparse"))
		put(t, f, off, noise(byte(node), 100))
		defer f.Close()
	}
	check := func(f *os.File) {
		for node, off := range offsets {
			got := bytes.Repeat([]byte{0xff}, 200)
			_, err := f.ReadAt(got, off-100)
			must(t, err)
			same(t, f.Name(), got, append(make([]byte, 100), noise(byte(node), 100)...))
		}
		if size := stat(t, f).Size; size != 1<<40+100 {
			t.Errorf("%s has size %d", f.Name(), size)
		}
	}
	f := open(t, job.Path(1, "sparse"), os.O_RDONLY)
	check(f)
	must(t, f.Sync())
	stored := open(t, filepath.Join(job.Backing, "sparse"), os.O_RDONLY)
	check(stored)
	if used := stat(t, stored).Blocks * 512; used > 16*extent {
		t.Errorf("the backing file takes %d bytes", used)
	}
}

// TestFallocate repeats each call on a plain file, which says what must come of it.
func TestFallocate(t *testing.T) {
	job := start(t, 3)
	plain := create(t, filepath.Join(job.Backing, "plain"))
	writer, allocator := create(t, job.Path(0, "file")), create(t, job.Path(1, "file"))
	reader := open(t, job.Path(2, "file"), os.O_RDONLY)
	for i, call := range []struct {
		mode   uint32
		off, n int64
	}{
		{0, 100, 200},
		{0, extent, 5 * extent},
		{unix.FALLOC_FL_KEEP_SIZE, 0, 20 * extent},
		{unix.FALLOC_FL_KEEP_SIZE | unix.FALLOC_FL_PUNCH_HOLE, extent - 9, extent + 30},
		{unix.FALLOC_FL_ZERO_RANGE, 2 * extent, 7 * extent},
	} {
		for _, f := range []*os.File{plain, writer} {
			put(t, f, 11, noise(byte(i), 3*extent))
		}
		err := unix.Fallocate(fd(plain), call.mode, call.off, call.n)
		refused(t, fmt.Sprintf("%+v", call), unix.Fallocate(fd(allocator), call.mode, call.off, call.n), err)
		want, err := os.ReadFile(plain.Name())
		must(t, err)
		holds(t, reader, want)
	}
}

// appendRecords appends numbered lines from two threads of each node, and checks that all arrived whole and in order.
func appendRecords(t *testing.T, job *jobtest.Job, name string) {
	const records = 40
	writers := 2 * len(job.Mounts)
	record := func(writer, i int) string {
		return fmt.Sprintf("%d %d %s\n", writer, i, strings.Repeat(string(rune('a'+writer)), i*i*5))
	}
	together(t, writers, func(writer int) error {
		f, err := os.OpenFile(job.Path(writer/2, name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
		for i := 0; i < records && err == nil; i++ {
			_, err = f.WriteString(record(writer, i))
		}
		return errors.Join(err, f.Close())
	})
	all, err := os.ReadFile(job.Path(0, name))
	must(t, err)
	next, lines := make([]int, writers), 0
	for line := range strings.Lines(string(all)) {
		writer := int(line[0] - '0')
		if writer >= writers || line != record(writer, next[writer]) {
			t.Fatalf("line %d is damaged or out of order: %.40q", lines, line)
		}
		next[writer]++
		lines++
	}
	if lines != writers*records {
		t.Errorf("%d lines of %d", lines, writers*records)
	}
}

func TestAppend(t *testing.T) {
	job := start(t, 3)
	appendRecords(t, job, "log")

	f := create(t, job.Path(0, "switched"))
	put(t, create(t, job.Path(1, "switched")), 0, []byte("first "))
	_, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, unix.O_APPEND)
	must(t, err)
	large := noise(1, 3<<20+1)
	_, err = f.Write(large)
	must(t, err)
	fileHolds(t, job.Path(2, "switched"), append([]byte("first "), large...))
}

func TestSynchronousWritesReachTheBacking(t *testing.T) {
	job := start(t, 2)
	want := noise(1, extent+100)
	put(t, open(t, job.Path(0, "flag"), os.O_WRONLY|os.O_CREATE|unix.O_DSYNC), 0, want)
	fileHolds(t, filepath.Join(job.Backing, "flag"), want)
	_, err := unix.Pwritev2(fd(create(t, job.Path(1, "call"))), [][]byte{want}, 0, unix.RWF_DSYNC)
	must(t, err)
	fileHolds(t, filepath.Join(job.Backing, "call"), want)
}

// storm signals the calling thread, which must be locked, until the returned function is called.
func storm() (stop func()) {
	thread, done, ended := unix.Gettid(), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		for {
			select {
			case <-done:
				return
			case <-time.After(50 * time.Microsecond):
				_ = unix.Tgkill(os.Getpid(), thread, unix.SIGURG)
			}
		}
	}()
	return func() { close(done); <-ended }
}

// Package unix does not retry, so a short count or EINTR would show.
func TestSignalsDoNotCutCallsShort(t *testing.T) {
	job := start(t, 2)
	want := noise(1, 6<<20)
	together(t, 2, func(node int) error {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer storm()()
		fd, err := unix.Open(job.Path(node, "file"), unix.O_RDWR|unix.O_CREAT, 0o644)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		for off, end, i := node*len(want)/2, (node+1)*len(want)/2, 0; off < end; i++ {
			p := want[off:min(off+[]int{4608, 4608, 4608, 300_000}[i%4], end)]
			got := make([]byte, len(p))
			written, writeErr := unix.Pwrite(fd, p, int64(off))
			read, readErr := unix.Pread(fd, got, int64(off))
			if written != len(p) || read != len(p) || !bytes.Equal(got, p) {
				return errors.Join(fmt.Errorf("at %d: wrote %d and read %d of %d bytes", off, written, read, len(p)), writeErr, readErr)
			}
			off += len(p)
		}
		return unix.Fsync(fd)
	})
	fileHolds(t, filepath.Join(job.Backing, "file"), want)
}

func TestMappings(t *testing.T) {
	job := start(t, 2, "--rules", rulesFile(t, `passthrough = ["*.map", "*.log"]`))
	want := noise(1, 3*extent)
	t.Run("an ordinary file maps only privately", func(t *testing.T) {
		put(t, create(t, job.Path(0, "data")), 0, want)
		f := create(t, job.Path(1, "data"))
		_, err := unix.Mmap(fd(f), 0, len(want), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		refused(t, "MAP_SHARED", err, unix.ENODEV)
		m, err := unix.Mmap(fd(f), 0, len(want), unix.PROT_READ, unix.MAP_PRIVATE)
		must(t, err)
		same(t, "the mapping", m, want)
		must(t, unix.Munmap(m))
	})
	t.Run("a passthrough file maps shared", func(t *testing.T) {
		f, reader := create(t, job.Path(0, "a.map")), open(t, job.Path(1, "a.map"), os.O_RDONLY)
		must(t, f.Truncate(int64(len(want))))
		m, err := unix.Mmap(fd(f), 0, len(want), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		must(t, err, f.Close())
		copy(m, want)
		must(t, unix.Msync(m, unix.MS_SYNC))
		fileHolds(t, filepath.Join(job.Backing, "a.map"), want)
		holds(t, reader, want)
		copy(m[5:], "after the last msync")
		changed := bytes.Clone(m)
		must(t, unix.Munmap(m))
		fileHolds(t, job.Path(1, "a.map"), changed)
	})
	t.Run("a passthrough read sees a change that leaves size and time alone", func(t *testing.T) {
		writer, reader := create(t, job.Path(0, "b.map")), open(t, job.Path(1, "b.map"), os.O_RDONLY)
		second := time.Unix(1e9, 0) // Lustre's clock is no finer
		for _, text := range []string{"one", "two", "six"} {
			put(t, writer, 0, []byte(text))
			must(t, os.Chtimes(writer.Name(), second, second))
			holds(t, reader, []byte(text))
			if got := stat(t, reader).Mtim; got.Nano() != second.UnixNano() {
				t.Errorf("the time is %v", got)
			}
		}
	})
	t.Run("a passthrough log is in the backing at once", func(t *testing.T) {
		put(t, create(t, job.Path(0, "a.log")), 0, []byte("step 1\n"))
		fileHolds(t, filepath.Join(job.Backing, "a.log"), []byte("step 1\n"))
		appendRecords(t, job, "b.log")
	})
}
