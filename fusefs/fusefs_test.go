package fusefs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/internal/locks"
	"github.com/lexfs/lexfs/internal/previous"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// These tests play the kernel, to order events as no real one can be made to. test/semantics mounts.

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect(t testing.TB, what string, got, want fuse.Status) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// noKernel answers notifications as the kernel does for an inode that it does not know.
type noKernel struct{}

func (noKernel) InodeNotify(uint64, int64, int64) fuse.Status            { return fuse.ENOENT }
func (noKernel) InodeNotifyStoreCache(uint64, int64, []byte) fuse.Status { return fuse.ENOENT }

func unmounted(t testing.TB, fault backing.Fault) *filesystem {
	t.Helper()
	dir, err := backing.OpenDir(t.TempDir(), backing.Options{Fault: fault})
	must(t, err)
	e, err := wire.Listen(wire.Config{Job: "job", Nodes: 1, Secret: []byte("a secret for the test's job"), Log: zerolog.Nop()})
	must(t, err)
	node, err := shuffle.New(shuffle.Config{Nodes: 1, Wire: e, Backing: dir, Memory: 64 << 20, Extent: 4 << 20, Log: zerolog.Nop()})
	must(t, err)
	fs, err := newFilesystem(Config{Mountpoint: t.TempDir(), Node: node, Locks: locks.New(e), Backing: dir, Log: zerolog.Nop(),
		Previous: previous.New(previous.Config{Node: node, Wire: e, Backing: dir}),
		Blocks:   checkpoint.NewMount(checkpoint.MountConfig{Node: node, Wire: e, Backing: dir, Job: "job", Log: zerolog.Nop()})})
	must(t, err)
	fs.pages.Kernel = noKernel{}
	t.Cleanup(func() {
		fs.OnUnmount()
		must(t, errors.Join(e.Close(), node.Close(), dir.Close()))
	})
	return fs
}

func header(node uint64, thread uint32) fuse.InHeader {
	return fuse.InHeader{NodeId: node, Caller: fuse.Caller{Pid: thread}}
}

func lookup(t testing.TB, fs *filesystem, name string, thread uint32) (out fuse.EntryOut) {
	t.Helper()
	in := header(fuse.FUSE_ROOT_ID, thread)
	expect(t, "lookup of "+name, fs.Lookup(nil, &in, name, &out), fuse.OK)
	return out
}

func create(t testing.TB, fs *filesystem, name string) (out fuse.CreateOut) {
	t.Helper()
	in := fuse.CreateIn{InHeader: header(fuse.FUSE_ROOT_ID, 1), Flags: unix.O_RDWR, Mode: 0o644, Umask: fs.umask}
	expect(t, "create of "+name, fs.Create(nil, &in, name, &out), fuse.OK)
	return out
}

func TestEachThreadHasItsOwnInodeUntilForgotten(t *testing.T) {
	fs := unmounted(t, nil)
	top := fs.Backing.Path()
	must(t, errors.Join(os.WriteFile(top+"/data", []byte("x"), 0o644), os.WriteFile(top+"/program", []byte("x"), 0o755), os.Mkdir(top+"/dir", 0o755)))
	for name, shared := range map[string]bool{"data": false, "program": true, "dir": true} {
		first, again, other := lookup(t, fs, name, 1), lookup(t, fs, name, 1), lookup(t, fs, name, 2)
		if first.NodeId != again.NodeId || (first.NodeId == other.NodeId) != shared || first.Ino != other.Ino {
			t.Errorf("%s: got %v, %v and %v", name, &first, &again, &other)
		}
		for _, e := range []fuse.EntryOut{first, again, other} {
			fs.Forget(e.NodeId, 1)
		}
	}
	if ids, paths := fs.inodes.Len(); ids != 2 || paths != 1 {
		t.Errorf("left %d inodes and %d paths", ids, paths)
	}
}

func TestSecondTryAtAnOpenCannotLoseItsFile(t *testing.T) {
	fs := unmounted(t, nil)
	path := filepath.Join(fs.Backing.Path(), "side")
	for try, want := range []fuse.Status{fuse.Status(unix.ESTALE), fuse.OK} {
		must(t, os.WriteFile(path, []byte("x"), 0o644))
		in := fuse.OpenIn{InHeader: header(lookup(t, fs, "side", 1).NodeId, 1), Flags: unix.O_RDWR | unix.O_TRUNC}
		must(t, os.Remove(path))
		expect(t, fmt.Sprint("try ", try), fs.Open(nil, &in, &fuse.OpenOut{}), want)
	}
}

func TestStatAsksTheBackingOnce(t *testing.T) {
	calls := 0
	fs := unmounted(t, func(backing.Op, string) error { calls++; return nil })
	path := filepath.Join(fs.Backing.Path(), "small")
	must(t, os.WriteFile(path, []byte("x"), 0o644))
	calls, fs.inodes.FreshFor = 0, time.Hour // however slow this machine is
	in, out := fuse.GetAttrIn{InHeader: header(lookup(t, fs, "small", 1).NodeId, 1)}, fuse.AttrOut{}
	expect(t, "getattr", fs.GetAttr(nil, &in, &out), fuse.OK)
	if calls != 1 || out.Size != 1 {
		t.Errorf("%d calls gave size %d", calls, out.Size)
	}
	must(t, os.WriteFile(path, []byte("longer"), 0o644))
	expect(t, "a later getattr", fs.GetAttr(nil, &in, &out), fuse.OK)
	if out.Size != 6 {
		t.Errorf("a later getattr gave size %d", out.Size)
	}
}

func TestLookupsShareAStatButNeverAnOlderOne(t *testing.T) {
	const late = 20
	var calls atomic.Int32
	entered, resume := make(chan struct{}), make(chan struct{})
	fs := unmounted(t, func(_ backing.Op, path string) error {
		if path == "dir" && calls.Add(1) == 1 {
			close(entered)
			<-resume
			return unix.ENOENT // what it saw before the mkdir
		}
		return nil
	})
	var all sync.WaitGroup
	all.Go(func() { _ = fs.lookup("dir", 0, &fuse.EntryOut{}) })
	<-entered
	must(t, fs.Backing.Mkdir("new", 0o755))
	must(t, fs.Backing.Rename("new", "dir", 0))
	for range late {
		all.Go(func() {
			if err := fs.lookup("dir", 0, &fuse.EntryOut{}); err != nil {
				t.Error(err)
			}
		})
	}
	time.Sleep(20 * time.Millisecond)
	if calls.Load() != 1 {
		t.Error("a lookup did not wait for the stat in progress")
	}
	close(resume)
	all.Wait()
}

func TestErrno(t *testing.T) {
	fs := filesystem{Config: Config{Log: zerolog.Nop()}}
	for err, want := range map[error]unix.Errno{
		&os.PathError{Err: unix.EDQUOT}:                unix.EDQUOT,
		errors.New("no errno"):                         unix.EIO,
		errors.Join(unix.ECONNRESET, wire.ErrDead):     unix.EIO,
		unix.Errno(524):                                unix.EIO,
		fmt.Errorf("on this backing: %w", unix.ENOSYS): unix.EOPNOTSUPP,
	} {
		expect(t, err.Error(), fs.status(err), fuse.Status(want))
	}
}

// transfer writes and reads back the same place, which stays in memory.
func transfer(t testing.TB, size int) (write, read func()) {
	fs := unmounted(t, nil)
	fh := create(t, fs, "file").Fh
	writeIn, data := &fuse.WriteIn{Fh: fh}, [][]byte{bytes.Repeat([]byte{7}, size)}
	readIn, into := &fuse.ReadIn{Fh: fh}, make([]byte, size)
	write = func() {
		if n, status := fs.Writev(nil, writeIn, data); int(n) != size {
			t.Fatal(n, status)
		}
	}
	write()
	return write, func() {
		r, status := fs.Read(nil, readIn, into)
		if !status.Ok() || r.Size() != size || into[size-1] != 7 {
			t.Fatal(r, status)
		}
		r.Done()
	}
}

func BenchmarkTransfer(b *testing.B) {
	for _, size := range []int{4608, 1 << 20} {
		write, read := transfer(b, size)
		for name, call := range map[string]func(){"write": write, "read": read} {
			b.Run(fmt.Sprint(name, "/", size), func(b *testing.B) {
				b.ReportAllocs()
				b.SetBytes(int64(size))
				for b.Loop() {
					call()
				}
			})
		}
	}
}

func FuzzViewChunks(f *testing.F) {
	run, _ := binary.Append(nil, binary.LittleEndian, []int64{1, 8, 8})
	f.Add(uint32(24), uint32(0), uint32(10), uint32(10), uint32(14), run)
	f.Add(uint32(0), uint32(1), uint32(1<<31), uint32(0), uint32(0), run)
	f.Fuzz(func(t *testing.T, total, offset1, length1, offset2, length2 uint32, data []byte) {
		var h handle
		data = append(bytes.Clone(data), make([]byte, 2*chunkSize)...)
		for _, head := range [][]uint32{{total, offset1, length1, 0}, {total, offset2, length2, 0}} {
			chunk, _ := binary.Append(nil, binary.NativeEndian, head)
			view, err := h.receiveView(append(chunk, data[min(head[1], chunkSize):][:chunkSize-chunkHead]...))
			if view == nil || total == 0 {
				continue
			}
			if whole, wholeErr := layout.ParseView(data[:total]); err != nil || wholeErr != nil || whole.Len() != view.Len() {
				t.Fatalf("in chunks: %v, %v; whole: %v, %v", view, err, whole, wholeErr)
			}
		}
	})
}
