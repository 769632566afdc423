package semantics

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func mapShared(t *testing.T, f *os.File, size, protection int) []byte {
	t.Helper()
	m, err := unix.Mmap(fd(f), 0, size, protection, unix.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { _ = unix.Munmap(m) }) // the test may have done so
	return m
}

// residentPages counts the pages of a mapping that are in the page cache.
func residentPages(t *testing.T, m []byte) int {
	t.Helper()
	resident := make([]byte, len(m)/os.Getpagesize())
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&m[0])), uintptr(len(m)), uintptr(unsafe.Pointer(&resident[0]))); errno != 0 {
		t.Fatal(errno)
	}
	return bytes.Count(resident, []byte{1})
}

// mappingHolds reads a mapping through a system call. A fault in Go code would keep the runtime from stopping
// the world for as long as it took.
func mappingHolds(t *testing.T, m, want []byte) {
	t.Helper()
	scratch := filepath.Join(t.TempDir(), "mapping")
	must(t, os.WriteFile(scratch, m, 0o644))
	fileHolds(t, scratch, want)
}

func TestReadOnlyMappings(t *testing.T) {
	job := start(t, 2)
	t.Run("follow closes and syncs, and reads follow every write", func(t *testing.T) {
		want := noise(1, 3*extent)
		must(t, os.WriteFile(job.Path(0, "input"), want, 0o644))
		f := open(t, job.Path(1, "input"), os.O_RDONLY)
		m := mapShared(t, f, len(want), unix.PROT_READ)
		mappingHolds(t, m, want)
		for step := range 6 {
			writer := create(t, job.Path(step%2, "input"))
			for at := range int64(3) {
				copy(want[at*extent:], noise(byte(step), 100))
				put(t, writer, at*extent, want[at*extent:][:100])
				if step < 3 {
					holds(t, f, want)
				}
			}
			must(t, []func() error{writer.Close, writer.Sync}[step/2%2]())
			mappingHolds(t, m, want)
		}
	})
	t.Run("are refused while the file is being written", func(t *testing.T) {
		writer := create(t, job.Path(0, "output"))
		create(t, job.Path(1, "output")) // a second node's first open pauses the writer
		// So do two questions of size, and an open by name may ask that many.
		found := open(t, job.Path(1, "output"), unix.O_PATH)
		put(t, writer, 0, noise(1, extent))
		_, err := unix.Mmap(fd(reopen(t, found, os.O_RDONLY)), 0, extent, unix.PROT_READ, unix.MAP_SHARED)
		refused(t, "mmap", err, unix.ENODEV)
	})
	t.Run("hold the unclosed writes of an idle writer", func(t *testing.T) {
		writer, want := create(t, job.Path(0, "idle")), noise(1, extent)
		other := create(t, job.Path(1, "idle"))
		put(t, writer, 0, want)
		stat(t, other)
		stat(t, other)
		m := mapShared(t, open(t, job.Path(1, "idle"), os.O_RDONLY), extent, unix.PROT_READ)
		mappingHolds(t, m, want)
		want = noise(2, extent)
		put(t, writer, 0, want)
		must(t, writer.Close())
		mappingHolds(t, m, want)
	})
	t.Run("a long read leaves few pages behind", func(t *testing.T) {
		const size = 24 << 20
		must(t, os.WriteFile(filepath.Join(job.Backing, "large"), make([]byte, size), 0o644))
		f := open(t, job.Path(0, "large"), os.O_RDONLY)
		_, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{f}, make([]byte, 1<<20))
		must(t, err)
		if left := residentPages(t, mapShared(t, f, size, unix.PROT_READ)) * os.Getpagesize(); left > size/2 {
			t.Errorf("%d bytes are in the page cache", left)
		}
	})
	t.Run("numpy", func(t *testing.T) {
		const python = "/usr/bin/python3"
		if exec.Command(python, "-c", "import numpy").Run() != nil {
			jobtest.Skip(t, "%s has no numpy", python)
		}
		shell(t, python+` -c '
import sys, numpy as np
want = np.arange(100_000.0)
np.save(sys.argv[1] + "/field.npy", want)
assert (np.load(sys.argv[2] + "/field.npy", mmap_mode="r") == want).all()' "$@"`, job.Mounts...)

		rules := rulesFile(t, `array = [{blocks = "a.{rank}", file = "a", global = [4], grid = [2], dtype = "u1", order = "c", rank_order = "c"}]`)
		dump := start(t, 2, "--rules", rules)
		must(t, os.WriteFile(dump.Path(0, "a.0"), []byte{10, 11}, 0o644), os.WriteFile(dump.Path(1, "a.1"), []byte{12, 13}, 0o644))
		if out := shell(t, `"$@"`, python, jobtest.Root(t)+"/examples/numpy/read.py", dump.Path(1, "a"), "data", "2"); out != "shape (4,)\n12\n" {
			t.Errorf("read.py printed %q", out)
		}
	})
}

func TestAnUnchangedInputIsLoadedOnce(t *testing.T) {
	job, want := start(t, 2), noise(1, 24*extent) // each node would read a small file by itself
	stored := filepath.Join(job.Backing, "input")
	must(t, os.WriteFile(stored, want, 0o644))
	jobtest.Eventually(t, "the input to be older than two ticks of the kernel's clock", func() bool {
		return time.Since(time.Unix(new(lstat(t, stored).Ctim).Unix())) > 50*time.Millisecond
	})
	for round := range 4 {
		f := open(t, job.Path(round%2, "input"), []int{os.O_RDONLY, unix.O_DIRECT}[round/2])
		holds(t, f, want)
		must(t, f.Close())
	}
	if loaded := job.Total().BytesLoaded; loaded != int64(len(want)) {
		t.Errorf("%d bytes were loaded, want %d", loaded, len(want))
	}
}

func TestCachedReadsAndSeeksFollowEveryChange(t *testing.T) {
	job := start(t, 2)
	for seed := range uint64(4) {
		name, random := fmt.Sprint("file", seed), rand.New(rand.NewPCG(seed, 0))
		must(t, os.WriteFile(job.Path(0, name), nil, 0o644))
		readers := []*os.File{open(t, job.Path(0, name), os.O_RDONLY), open(t, job.Path(1, name), os.O_RDONLY), create(t, job.Path(0, name))}
		var want []byte
		resize := func(size int) { want = append(want, make([]byte, max(size-len(want), 0))...)[:size:size] }
		writers := []*os.File{readers[2], create(t, job.Path(1, name))}
		for step := range 120 {
			writer, reader, off := writers[random.IntN(2)], readers[random.IntN(3)], random.IntN(4*extent)
			switch random.IntN(9) {
			case 0, 1, 2:
				p := noise(byte(step), 1+random.IntN(9000))
				put(t, writer, int64(off), p)
				resize(max(len(want), off+len(p)))
				copy(want[off:], p)
			case 3:
				must(t, writer.Truncate(int64(off)))
				resize(off)
			case 4:
				must(t, writer.Sync())
			case 5:
				stat(t, reader)
			case 6:
				if end, err := reader.Seek(0, io.SeekEnd); end != int64(len(want)) {
					t.Fatalf("seed %d, step %d: the end is at %d, want %d: %v", seed, step, end, len(want), err)
				}
			default:
				holds(t, reader, want)
			}
		}
	}
}

// Truncates stop every read, and closes wait for the reads that fill pages.
func TestCachedReadsAmidClosesAndTruncates(t *testing.T) {
	const rounds, size = 40, 4 * extent
	job := start(t, 3)
	must(t, os.WriteFile(job.Path(0, "busy"), make([]byte, size), 0o644))
	readers := []*os.File{open(t, job.Path(0, "busy"), os.O_RDONLY), open(t, job.Path(1, "busy"), os.O_RDONLY)}
	var written, finished atomic.Int32
	together(t, 6, func(i int) (err error) {
		if i < 4 { // two threads share each descriptor
			for got := make([]byte, size); finished.Load() < 2 && err == nil; {
				least := written.Load()
				if _, err = readers[i%2].ReadAt(got, 0); err == nil && int32(got[extent]) < least {
					err = fmt.Errorf("a read gave round %d after round %d was written", got[extent], least)
				}
			}
			return err
		}
		defer finished.Add(1)
		for round := int32(1); round <= rounds && err == nil; round++ {
			var f *os.File
			if f, err = os.OpenFile(job.Path(i-3, "busy"), os.O_WRONLY, 0); err != nil {
				break
			} else if i == 4 {
				err = f.Truncate(size + int64(round%2*extent))
			} else if _, err = f.WriteAt([]byte{byte(round)}, extent); err == nil {
				written.Store(round)
			}
			err = errors.Join(err, f.Close())
		}
		return err
	})
}

// The released interposer does not ask for a direct descriptor.
func TestViewsOfACachedDescriptor(t *testing.T) {
	const runs, run = 300, 1000
	job := start(t, 2)
	want := noise(1, 2*runs*run-run/2)
	must(t, os.WriteFile(job.Path(0, "array"), want, 0o644))
	library, own := open(t, job.Path(1, "array"), os.O_RDONLY), open(t, job.Path(1, "array"), os.O_RDONLY)
	for first := range 2 {
		var packed []byte
		for at := first * run; at < len(want); at += 2 * run {
			packed = append(packed, want[at:min(at+run, len(want))]...)
		}
		must(t, setView(own, tagRepeat, 2*runs, 2*run, tagRun, int64(first*run), run))
		for range 2 {
			holds(t, own, packed)
			holds(t, library, want)
			if size := stat(t, own).Size; size != int64(len(want)) {
				t.Errorf("the size is %d", size)
			}
		}
	}
	must(t, setView(own))
	holds(t, own, want)
}

func TestWritableMappingsFromTwoNodes(t *testing.T) {
	const size = 10_000
	job := start(t, 2, "--rules", rulesFile(t, `passthrough = ["*.map"]`))
	begin := func(node int, name string) []byte {
		f := create(t, job.Path(node, name))
		must(t, f.Truncate(size))
		m := mapShared(t, f, size, unix.PROT_READ|unix.PROT_WRITE)
		must(t, f.Close())
		return m
	}
	want := noise(1, size)
	for turn := range 4 {
		m := begin(turn%2, "in turn.map")
		copy(m[turn*size/4:], want[turn*size/4:][:size/4])
		must(t, unix.Msync(m, unix.MS_SYNC), unix.Munmap(m))
	}
	fileHolds(t, filepath.Join(job.Backing, "in turn.map"), want)

	first, second := begin(0, "at once.map"), begin(1, "at once.map")
	copy(first, want[:size/2])
	copy(second[size/2:], want[size/2:])
	must(t, unix.Msync(first, unix.MS_SYNC), unix.Munmap(first))
	refused(t, "the second node's msync", unix.Msync(second, unix.MS_SYNC), unix.EIO)
	must(t, unix.Munmap(second))
	fileHolds(t, filepath.Join(job.Backing, "at once.map"), append(want[:size/2], make([]byte, size/2)...))
	if r := job.End()[1]; r.Code != 1 || !strings.Contains(r.Stderr, "at once.map") || strings.Contains(r.Stderr, "in turn.map") {
		t.Errorf("the daemon exited with status %d", r.Code)
	}
}

// BenchmarkReads compares a read-only descriptor, which uses the page cache, with a direct one.
func BenchmarkReads(b *testing.B) {
	const size = 256 << 20
	job := jobtest.Start(b, jobtest.Options{Nodes: 2, Flags: []string{"--memory", "1GiB"}})
	if err := os.WriteFile(filepath.Join(job.Backing, "input"), noise(1, size), 0o644); err != nil {
		b.Fatal(err)
	}
	for _, shape := range []struct {
		name       string
		read, step int64
	}{{"4MiB", 4 << 20, 4 << 20}, {"whole", size, size}, {"strided", 4608, 8 * 4608}} {
		for _, way := range []struct {
			name  string
			flags int
		}{{"direct", unix.O_DIRECT}, {"cached", os.O_RDONLY}} {
			b.Run(shape.name+"/"+way.name, func(b *testing.B) {
				p := noise(0, int(shape.read))
				b.SetBytes(size / shape.step * shape.read)
				for b.Loop() {
					f, err := os.OpenFile(job.Path(0, "input"), way.flags, 0)
					for off := int64(0); off+shape.step <= size && err == nil; off += shape.step {
						_, err = f.ReadAt(p, off)
					}
					if err := errors.Join(err, f.Close()); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
