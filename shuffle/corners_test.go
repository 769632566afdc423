package shuffle

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/jobtest"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
)

// moment is how long a call that should be waiting is given to go wrong.
const moment = 100 * time.Millisecond

// barrier holds back the calls of one method, once it is armed.
type barrier struct {
	method  wire.ID
	armed   atomic.Bool
	waiting atomic.Int32
	lifted  chan struct{}
	lift    func()
}

func newBarrier(method wire.ID) *barrier {
	b := &barrier{method: method, lifted: make(chan struct{})}
	b.lift = sync.OnceFunc(func() { close(b.lifted) })
	return b
}

func (b *barrier) pass(_, _ int, m wire.ID) error {
	if m == b.method && b.armed.Load() {
		b.waiting.Add(1)
		<-b.lifted
	}
	return nil
}

func (b *barrier) holds(calls int32) func() bool {
	return func() bool { return b.waiting.Load() >= calls }
}

func inBackground(do func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- do() }()
	return done
}

// A child that inherited the descriptor may close it at the same time as its parent.
func TestEveryCloseOfAHandleWaitsForItsBytes(t *testing.T) {
	const extent = 8 << 10
	writes := newBarrier(methodWrite)
	j := start(t, setup{nodes: 2, memory: 4 << 20, extent: extent, session: true, wireFault: writes.pass})
	handles := j.openAll("f")
	h := handles[0]
	writes.armed.Store(true)
	j.write(h, extent, []byte("in a batch"))
	child := inBackground(h.Flush)
	j.eventually("the first close has begun", func() bool {
		h.file.mu.Lock()
		defer h.file.mu.Unlock()
		return !h.dirty
	})
	time.AfterFunc(moment, writes.lift)
	j.check(h.Flush())
	j.expectStored("f", append(make([]byte, extent), "in a batch"...))
	j.check(<-child)
	j.release(handles...)
}

func TestAWriteThatSpansAnotherRanksCloseEndsWithItsOwn(t *testing.T) {
	const extent = 64 << 10
	writes := newBarrier(methodWrite)
	j := start(t, setup{nodes: 2, memory: 4 << 20, extent: extent, session: true, wireFault: writes.pass})
	quick, slow, later := j.open(0, "f", os.O_RDWR|os.O_CREATE), j.open(0, "f", os.O_RDWR), j.open(1, "f", os.O_RDWR)
	writes.armed.Store(true)
	j.write(quick, 0, []byte("quick"))
	wrote := inBackground(func() error { return slow.Write(layout.Identity, extent, noise(1, extent/2)) })
	j.eventually("the write is on its way", writes.holds(1))
	j.release(quick)
	writes.lift()
	j.check(<-wrote)
	j.release(slow)
	j.write(later, extent, []byte("in order"))
	j.release(later)
}

func TestOneNodeKeepsNoHistory(t *testing.T) {
	j := start(t, setup{nodes: 1, memory: 4 << 20, extent: 8 << 10, session: true})
	h := j.open(0, "f", os.O_RDWR|os.O_CREATE)
	j.write(h, 0, []byte("alone"))
	j.check(h.Flush())
	if n := j.nodes[0].remembered.Load(); n != 0 {
		t.Errorf("%d strides are remembered after the close", n)
	}
	j.release(h)
}

func TestStatSeesThisNodesBatches(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 4 << 20, extent: 8 << 10, session: true})
	h := j.open(0, "f", os.O_WRONLY|os.O_CREATE)
	j.write(h, 0, []byte("in a batch"))
	if st, err := j.nodes[0].Stat("f"); err != nil || st.Size != 10 {
		t.Errorf("the size is %d: %v", st.Size, err)
	}
	j.release(h)
}

func TestWritesRefusedAfterASyncAreRecorded(t *testing.T) {
	for _, cause := range []string{"its home dies", "a read fails"} {
		t.Run(cause, func(t *testing.T) {
			j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10, peerTimeout: 2 * time.Second,
				backingFault: func(_ int, op backing.Op, _ string) error {
					if op == backing.OpRead {
						return unix.EIO
					}
					return nil
				}})
			handles := j.openAll("f")
			home := j.nodes[0].homeOfID(handles[0].file.id)
			h := handles[1-home]
			j.write(h, 0, []byte("the first half"))
			j.check(h.Sync())
			must(h.Size())
			if cause == "its home dies" {
				j.kill(home)
			} else {
				_, _ = h.Read(layout.Identity, 0, make([]byte, 1))
			}
			j.eventually("the error sticks", func() bool { return h.file.err() != nil })
			for range 2 {
				if err := h.Write(layout.Identity, 14, []byte("the second")); !errors.Is(err, unix.EIO) {
					t.Errorf("write: %v", err)
				}
			}
			if err := j.finish(); !j.lists("f") || !slices.Equal(j.journal.failed, []string{"f"}) {
				t.Errorf("the job ended with %v, and the journal has %v failed", err, j.journal.failed)
			}
		})
	}
}

// Each rank has looked at the old file by the time that the first empties it.
func TestRanksThatAllTruncateDoNotEachStopTheOthers(t *testing.T) {
	const nodes = 6
	opens := newBarrier(wire.ID(callOpen))
	var freezes atomic.Int32
	j := start(t, setup{nodes: nodes, memory: 1 << 20, extent: 8 << 10, wireFault: func(from, to int, m wire.ID) error {
		if m == wire.ID(callFreeze) {
			freezes.Add(1)
		}
		return opens.pass(from, to, m)
	}})
	j.check(os.WriteFile(j.dirs[0]+"/f", []byte("old"), 0o644))
	home, handles := j.nodes[0].homeOfInode(must(j.nodes[0].Stat("f")).Ino), make([]*Handle, nodes)
	open := func(node int) (err error) {
		handles[node], err = j.nodes[node].Open("f", os.O_RDWR|os.O_TRUNC, 0, OpenOptions{})
		return err
	}
	opens.armed.Store(true)
	others := inBackground(func() error { return each(slices.Delete(j.nodes[0].everyone(), home, home+1), nodes, open) })
	j.eventually("the others have looked", opens.holds(nodes-1))
	j.check(open(home))
	opens.lift()
	j.check(<-others)
	if freezes.Load() > 0 {
		t.Error("an open stopped other nodes, though the file had not changed")
	}
	j.release(handles...)
}

func TestAFileIsKnownByTheNameThatItStillHas(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10})
	j.check(os.Mkdir(j.dirs[0]+"/d", 0o755))
	reader := j.open(0, "draft", os.O_RDONLY|os.O_CREATE)
	j.check(j.nodes[0].Link("draft", "d/f"))
	j.check(j.nodes[0].Unlink("draft"))
	h := j.open(1, "d/f", os.O_WRONLY)
	j.write(h, 0, []byte("buffered"))
	j.check(j.nodes[0].Rename("d", "e", 0))
	j.expectStored("e/f", []byte("buffered"))
	j.release(reader, h)
}

func TestALateNoticeDoesNotBringAFileBack(t *testing.T) {
	notices := newBarrier(wire.ID(callNotice))
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10, session: true, wireFault: notices.pass})
	handles := j.openAll("f")
	notices.armed.Store(true)
	fellBack := inBackground(func() error { _, err := homeFallBack.ask(j.nodes[0], handles[0].file.id, none{}); return err })
	j.eventually("the notice is on its way", notices.holds(1))
	j.release(handles...)
	time.AfterFunc(moment, notices.lift)
	j.check(<-fellBack)
	j.check(j.finish())
	for node, n := range j.nodes {
		if len(n.allFiles()) > 0 {
			t.Errorf("node %d still has the file", node)
		}
	}
}

// watched is a backing file that counts its writes on top of a cache from an earlier epoch.
type watched struct {
	backing.File
	fresh       atomic.Bool
	staleWrites atomic.Int32
}

func (w *watched) DropCache() { w.fresh.Store(true) }

func (w *watched) WriteAt(p []byte, off int64) (int, error) {
	if !w.fresh.Load() {
		w.staleWrites.Add(1)
	}
	return w.File.WriteAt(p, off)
}

func TestNothingIsWrittenOverAStaleCache(t *testing.T) {
	const extent = 8 << 10
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: extent})
	j.check(os.WriteFile(j.dirs[0]+"/f", noise(1, 2*extent), 0o644))
	writer, reader := j.open(0, "f", os.O_RDWR), j.open(1, "f", os.O_RDONLY)
	j.expect(reader, noise(1, 2*extent))
	fds := writer.file.fds
	w := &watched{File: fds.writer}
	fds.mu.Lock()
	fds.reader, fds.writer = w, w
	fds.mu.Unlock()
	overwrite := func(off int64) {
		j.write(writer, off, []byte("new"))
		j.check(writer.Flush())
		if w.staleWrites.Swap(0) > 0 {
			t.Errorf("at %d", off)
		}
	}
	overwrite(0)

	// Node 1 drops its own cache, and must then go through node 0's.
	must(reader.file.read(layout.Identity, extent, make([]byte, 1), false))
	j.check(os.Rename(j.dirs[0]+"/f", j.dirs[0]+"/g"))
	w.fresh.Store(false)
	overwrite(extent)
	j.release(writer, reader)
}

func TestAFailedFlushIsKnownEverywhereWithoutASync(t *testing.T) {
	const extent = 8 << 10
	j := start(t, setup{nodes: 4, memory: 1 << 20, extent: extent, backingFault: func(_ int, op backing.Op, _ string) error {
		if op == backing.OpWrite {
			return unix.EDQUOT
		}
		return nil
	}})
	handles := []*Handle{j.open(0, "f", os.O_RDWR|os.O_CREATE), j.open(2, "f", os.O_RDWR)}
	j.write(handles[0], extent, noise(1, extent))
	j.eventually("the other openers know", func() bool { return handles[0].file.err() != nil && handles[1].file.err() != nil })
	for i, h := range append(handles, j.open(3, "f", os.O_RDWR)) {
		if err := h.Write(layout.Identity, 0, []byte{1}); !errors.Is(err, unix.EDQUOT) || err.Error() != "node 1: write f: disk quota exceeded" {
			t.Errorf("handle %d: %v", i, err)
		}
	}
	if !slices.Equal(j.journal.failed, []string{"f"}) {
		t.Errorf("the journal has %v failed", j.journal.failed)
	}
}

func TestACachedSizeIsNotBelieved(t *testing.T) {
	const extent = 8 << 10
	t.Setenv("CACHE_SECONDS", "600")
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: extent, dirs: jobtest.Gluster(t, 2)})
	handles, want := j.openAll("log"), []byte(nil)
	for i := range 8 {
		line := noise(uint64(i), extent/2+1)
		h := j.open(i%2, "log", os.O_WRONLY)
		must(h.Append(line))
		j.release(h)
		want = append(want, line...)
		if st := must(j.nodes[1-i%2].Stat("log")); st.Size != int64(len(want)) {
			t.Errorf("the other node sees %d bytes of %d", st.Size, len(want))
		}
	}
	h := j.open(0, "log", os.O_RDONLY)
	j.expect(h, want)
	j.release(append(handles, h)...)
}

// NFS keeps no file for the sake of another node's descriptor.
func TestARemovedFileWhoseHandleIsStaleIsNoLoss(t *testing.T) {
	var removed atomic.Bool
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10, backingFault: func(_ int, op backing.Op, _ string) error {
		if removed.Load() && (op == backing.OpStat || op == backing.OpWrite) {
			return unix.ESTALE
		}
		return nil
	}, background: true})
	h := j.open(0, "scratch", os.O_WRONLY|os.O_CREATE)
	j.check(j.nodes[1].Unlink("scratch"))
	j.write(h, 0, []byte("buffered"))
	removed.Store(true)
	j.release(h)
	j.eventually("its record ends", func() bool { return len(j.nodes[0].allFiles()) == 0 || j.lists("scratch") })
	j.check(j.finish())
}

func TestStatsFitInAMessageHoweverManyFilesAreOpen(t *testing.T) {
	const method, files = 255, 4000
	j := start(t, setup{nodes: 1, memory: 1 << 20, extent: 8 << 10})
	n := j.nodes[0]
	for id := range uint64(files) {
		must(n.learn(info{ID: id, Ino: id, Path: fmt.Sprintf("%0100d", id), Placement: layout.Striped(8<<10, 1, 0, nil)}))
	}
	wire.Serve(n.cfg.Wire, method, func(int, none) (Stats, error) { return n.Stats(), nil })
	_, err := wire.Ask[none, Stats](n.cfg.Wire, 0, method, none{})
	j.check(err)
}
