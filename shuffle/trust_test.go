package shuffle

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/wire/wiretest"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

func TestAnErrorSticksToItsFileOnEveryNode(t *testing.T) {
	for _, op := range []backing.Op{backing.OpWrite, backing.OpSync, backing.OpClose} {
		for _, errno := range []unix.Errno{unix.ENOSPC, unix.EDQUOT, unix.EIO} {
			t.Run(fmt.Sprint(op, " ", errno), func(t *testing.T) {
				var armed atomic.Bool
				j := start(t, setup{nodes: 3, memory: 1 << 20, extent: 8 << 10, backingFault: func(node int, at backing.Op, path string) error {
					if node == 2 && at == op && path == "bad" && armed.CompareAndSwap(true, false) {
						return errno
					}
					return nil
				}})
				handles := j.openAll("bad")
				armed.Store(true)
				_ = handles[0].Write(layout.Identity, 0, noise(1, 50_000)) // it may see the error already
				for _, h := range handles {
					for call, err := range []error{h.Sync(), h.Sync(), h.Write(layout.Identity, 0, []byte{1}), h.Close(), h.Release()} {
						if !errors.Is(err, errno) {
							t.Errorf("call %d on node %d: %v", call, h.file.node.cfg.Node, err)
						}
					}
				}
				if err := j.nodes[1].Rename("bad", "final", 0); !errors.Is(err, errno) {
					t.Errorf("rename: %v", err)
				}
				j.eventually("its memory is freed", func() bool {
					return !slices.ContainsFunc(handles, func(h *Handle) bool { return h.file.owned.Holds() })
				})

				good := j.open(1, "good", os.O_WRONLY|os.O_CREATE)
				j.write(good, 0, noise(2, 50_000))
				j.release(good)
				if err := j.finish(); err == nil || !strings.Contains(err.Error(), "bad: node 2") || strings.Contains(err.Error(), "good") {
					t.Errorf("the job ended with %v", err)
				}
				j.expectStored("good", noise(2, 50_000))
				if !slices.Equal(j.journal.failed, []string{"bad"}) || !j.journal.has("bad") || j.journal.has("good") {
					t.Errorf("the journal has %v failed and %v in flight", j.journal.failed, j.journal.inFlight)
				}
			})
		}
	}
}

func TestWritersWaitOutAStall(t *testing.T) {
	const timeout = 2 * time.Second
	resume := make(chan struct{})
	j := start(t, setup{nodes: 3, memory: 64 << 10, extent: 16 << 10, peerTimeout: timeout, backingFault: func(_ int, op backing.Op, _ string) error {
		if op == backing.OpWrite {
			<-resume
		}
		return nil
	}})
	c, handles := newColumns(3, 1000, 400), j.openAll("f")
	var early atomic.Int32
	time.AfterFunc(2*timeout, func() { close(resume) })
	j.together(3, func(rank int) error {
		err := c.write(handles[rank], rank, 30_000)
		select {
		case <-resume:
		default:
			early.Add(1)
		}
		return err
	})
	j.release(handles...)
	j.check(j.finish())
	j.expectStored("f", c.bytes)
	if early.Load() > 0 {
		t.Error("a writer got rid of more bytes than the job has memory")
	}
}

func TestADeadNodeFailsOnlyWhatNeededIt(t *testing.T) {
	for _, victim := range []string{"the home", "another owner"} {
		t.Run(victim, func(t *testing.T) {
			j := start(t, setup{nodes: 3, memory: 1 << 20, extent: 8 << 10, peerTimeout: 2 * time.Second})
			safe := j.open(0, "safe", os.O_WRONLY|os.O_CREATE)
			j.write(safe, 0, noise(1, 40_000))
			j.check(safe.Sync())
			j.release(safe)
			j.eventually("its record ends", func() bool { return len(j.nodes[0].allFiles()) == 0 })

			handles := j.openAll("f")
			dead := handles[0].file.id.Home(3)
			if victim != "the home" {
				dead = (dead + 1) % 3
			}
			h, want := handles[(dead+1)%3], make([]byte, 3*8<<10)
			for extent := range 3 {
				j.write(h, int64(extent*8<<10), []byte("partial"))
				if h.file.Info().Owner(int64(extent)) != dead {
					copy(want[extent*8<<10:], "partial")
				}
			}
			j.kill(dead)
			if err := h.Sync(); !errors.Is(err, unix.EIO) {
				t.Errorf("sync: %v", err)
			}
			if err := j.finish(); err == nil || !j.lists("f") || j.lists("safe") || !j.journal.has("f") {
				t.Errorf("the job ended with %v", err)
			}
			j.expectStored("safe", noise(1, 40_000))
			j.expectStored("f", bytes.TrimRight(want, "\x00"))
		})
	}
}

func TestAppendsSurviveDroppedConnections(t *testing.T) {
	network := wiretest.NewFlaky(1, 32<<10)
	j := start(t, setup{nodes: 3, memory: 1 << 20, extent: 4 << 10, network: network})
	line := func(rank, i int) string { return fmt.Sprintln(rank, i, strings.Repeat("x", 40*i)) }
	handles := j.openAll("log")
	j.together(3, func(rank int) (err error) {
		for i := 0; i < 40 && err == nil; i++ {
			_, err = handles[rank].Append([]byte(line(rank, i)))
		}
		return err
	})
	j.release(handles...)
	var next [3]int
	for got := range strings.Lines(string(must(os.ReadFile(j.dirs[0] + "/log")))) {
		rank := int(got[0]-'0') % 3
		if got != line(rank, next[rank]) {
			t.Fatalf("got %.20q after %d lines of rank %d", got, next[rank], rank)
		}
		next[rank]++
	}
	if next != [3]int{40, 40, 40} || network.Cuts() == 0 {
		t.Errorf("lines of each rank: %v, with %d connections cut", next, network.Cuts())
	}
}

func TestAFileIsInFlightUntilItIsDurableAndItsWritersHaveClosed(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10})
	j.check(os.Mkdir(j.dirs[0]+"/d", 0o755))
	expect := func(after, path string, want bool) {
		t.Helper()
		if j.journal.has(path) != want {
			t.Errorf("after %s, %s in flight is %v", after, path, !want)
		}
	}
	handles, reader := j.openAll("d/f"), j.open(0, "d/f", os.O_RDONLY)
	expect("its creation", "d/f", true)
	j.write(handles[0], 0, noise(1, 20_000))
	j.check(handles[0].Sync())
	j.release(handles[0])
	expect("one writer's sync and close", "d/f", true)
	j.release(handles[1])
	expect("the other's close", "d/f", false)

	handles = j.openAll("d/f")
	expect("opening", "d/f", false)
	j.write(handles[0], 0, []byte{1})
	j.release(handles...)
	expect("a write that is not synced", "d/f", true)
	j.check(j.nodes[1].Rename("d", "e", 0))
	expect("renaming its directory", "d/f", false)
	expect("renaming its directory", "e/f", false)

	h := j.open(1, "e/f", os.O_WRONLY)
	j.check(h.Truncate(5))
	j.release(h)
	expect("a truncate", "e/f", true)
	j.check(j.nodes[0].SyncAll())
	expect("a sync of the job", "e/f", false)
	j.release(reader)
}

func TestStoppingStoresAndMarksOpenFiles(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 4 << 20, extent: 8 << 10})
	j.check(os.WriteFile(j.dirs[0]+"/input", []byte("deck"), 0o644))
	j.open(0, "input", os.O_RDWR) // as Fortran opens what it reads
	open, closed := j.open(1, "open", os.O_WRONLY|os.O_CREATE), j.open(1, "closed", os.O_WRONLY|os.O_CREATE)
	j.write(open, 9000, []byte("in a batch"))
	j.write(closed, 0, []byte("whole"))
	j.release(closed)
	j.check(j.finish())
	j.expectStored("open", append(make([]byte, 9000), "in a batch"...))
	if !slices.Equal(j.journal.interrupted, []string{"open"}) || len(j.journal.inFlight) > 0 {
		t.Errorf("interrupted: %v; in flight: %v", j.journal.interrupted, j.journal.inFlight)
	}
	if err := open.Write(layout.Identity, 0, []byte{1}); !errors.Is(err, unix.EROFS) {
		t.Errorf("a write after the end: %v", err)
	}
}

func TestPeersCannotNamePathsOutside(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10})
	n, good := j.nodes[0], layout.Striped(8<<10, 2, 0, nil)
	for _, path := range []string{"../x", "/etc/x", "a/../../x", "a\x00b"} {
		_, opened := proto.Open.Call(n.cfg.Wire, 1, proto.OpenRequest{Ino: 1, Path: path, Placement: good})
		_, noticed := proto.Notify.Call(n.cfg.Wire, 1, proto.Info{ID: 9, Path: path, Placement: good})
		_, moved := proto.Moved.Call(n.cfg.Wire, 1, proto.Move{From: "d", To: path})
		for _, err := range []error{opened, noticed, moved} {
			if !errors.Is(err, unix.EINVAL) {
				t.Errorf("%q: %v", path, err)
			}
		}
	}
	for _, placement := range []layout.Placement{{}, {Extent: 8 << 10, Nodes: 3}, {Extent: 1 << 40, Nodes: 2}} {
		if _, err := proto.Open.Call(n.cfg.Wire, 1, proto.OpenRequest{Ino: 1, Path: "f", Placement: placement}); !errors.Is(err, unix.EINVAL) {
			t.Errorf("%+v: %v", placement, err)
		}
	}
}
