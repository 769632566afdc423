package shuffle

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/layout"
)

// columns is a file in which each rank has every ranks'th run.
type columns struct {
	ranks, run int
	bytes      []byte
}

func newColumns(ranks, run, rows int) columns { return columns{ranks, run, noise(7, ranks*run*rows)} }

func (c columns) block(rank int) (v *layout.View, packed []byte) {
	for off := rank * c.run; off < len(c.bytes); off += c.ranks * c.run {
		packed = append(packed, c.bytes[off:off+c.run]...)
	}
	run := must(layout.Run(int64(rank*c.run), int64(c.run)))
	return must(layout.Repeat(run, int64(len(packed)/c.run), int64(c.ranks*c.run))), packed
}

func (c columns) write(h *Handle, rank, atOnce int) error {
	v, packed := c.block(rank)
	for at := 0; at < len(packed); at += atOnce {
		if err := h.Write(v, int64(at), packed[at:min(at+atOnce, len(packed))]); err != nil {
			return err
		}
	}
	return nil
}

func (c columns) read(h *Handle, rank int) error {
	v, want := c.block(rank)
	got := make([]byte, len(want))
	if _, err := h.Read(v, 0, got); err != nil {
		return err
	}
	return differ(got, want)
}

func TestEachExtentIsWrittenAndLoadedOnce(t *testing.T) {
	const extent, extents = 64 << 10, 24
	j := start(t, setup{nodes: 4, memory: 64 << 20, extent: extent})
	c := newColumns(4, 512, extents*extent/(4*512))
	handles := j.openAll("f")
	j.together(4, func(rank int) error { return c.write(handles[rank], rank, 10_000) })
	j.release(handles...)
	j.expectStored("f", c.bytes)
	if got := j.total(); got.WritesOut != extents || got.BytesOut != int64(len(c.bytes)) {
		t.Errorf("%d writes of %d bytes, want %d of %d", got.WritesOut, got.BytesOut, extents, len(c.bytes))
	}

	handles = j.openAll("f")
	j.together(4, func(rank int) error { return c.read(handles[rank], rank) })
	if loads := j.total().Loads; loads != extents {
		t.Errorf("four ranks caused %d loads of %d extents", loads, extents)
	}
	j.release(handles...)
}

func TestAFileLargerThanMemoryPassesThrough(t *testing.T) {
	const memory = 256 << 10
	c := newColumns(6, 700, 1200)
	for name, atOnce := range map[string]int{"together": 6, "one after another": 1} {
		t.Run(name, func(t *testing.T) {
			var j *job
			var most atomic.Int64
			j = start(t, setup{nodes: 2, memory: memory, extent: 32 << 10, backingFault: func(node int, op backing.Op, _ string) error {
				if op == backing.OpWrite {
					parallel.Raise(&most, j.nodes[node].owner.MemoryUsed())
				}
				return nil
			}})
			j.check(parallel.Each([]int{0, 1, 2, 3, 4, 5}, atOnce, func(rank int) error {
				h, err := j.nodes[rank%2].Open("f", os.O_WRONLY|os.O_CREATE, 0o644, OpenOptions{})
				if err == nil {
					err = c.write(h, rank, 50_000)
					_ = h.Release()
				}
				return err
			}))
			j.check(j.finish())
			j.expectStored("f", c.bytes)
			if most.Load() == 0 || most.Load() > memory {
				t.Errorf("extents took %d bytes of a budget of %d", most.Load(), memory)
			}
		})
	}
}

func TestTinyRunsFitInMessages(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 8 << 20, extent: 256 << 10})
	// Pairs of single bytes cannot be folded into one stride.
	pair := must(layout.Repeat(must(layout.Run(0, 1)), 2, 2))
	v, packed := must(layout.Repeat(pair, 100_000, 5)), noise(1, 200_000)
	want := make([]byte, 5*100_000-2)
	for i, b := range packed {
		want[i/2*5+i%2*2] = b
	}
	h := j.share(j.open(0, "f", os.O_RDWR|os.O_CREATE))
	j.check(h.Write(v, 0, packed))
	got := make([]byte, len(packed))
	must(h.Read(v, 0, got))
	j.check(differ(got, packed))
	j.release(h)
	j.expectStored("f", want)
}

// One stride of a view becomes a fragment for each extent that it touches.
func TestAColumnOfManyExtentsFitsInMessages(t *testing.T) {
	const rows, extent = 40_000, layout.MinExtent
	j := start(t, setup{nodes: 1, memory: 16 * extent, extent: extent})
	h, want := j.open(0, "f", os.O_RDWR|os.O_CREATE), make([]byte, rows)
	want[rows-1] = 1
	j.write(h, (rows-1)*extent, want[rows-1:])
	got := noise(1, rows)
	n, err := h.Read(must(layout.Repeat(must(layout.Run(0, 1)), rows, extent)), 0, got)
	j.check(errors.Join(err, differ(got[:n], want)))
	j.release(h)
}

func TestSmallFilesDoNotCostAnExtentEach(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 16 << 20, extent: 4 << 20})
	var handles []*Handle
	for i := range 100 {
		handles = append(handles, j.open(0, fmt.Sprint(i), os.O_WRONLY|os.O_CREATE))
		j.write(handles[i], 0, []byte("a line\n"))
	}
	if got := j.total(); got.WritesOut != 0 || got.BytesSent != 0 {
		t.Errorf("100 small files caused %d flushes and sent %d bytes", got.WritesOut, got.BytesSent)
	}
	j.release(handles...)
	j.eventually("records end and buffers are given back", func() bool {
		return !slices.ContainsFunc(j.nodes, func(n *Node) bool {
			return len(n.allFiles())+n.home.Len() > 0 || n.owner.MemoryUsed() > 0
		})
	})
}

func TestOffsetsPastFourGiB(t *testing.T) {
	const far = 5<<30 - 3
	j := start(t, setup{nodes: 3, memory: 1 << 20, extent: 64 << 10})
	handles := j.openAll("f")
	j.write(handles[0], far, []byte("far away"))
	j.release(handles[:2]...)
	got := make([]byte, 20)
	n := must(handles[2].Read(layout.Identity, far-2, got))
	j.check(differ(got[:n], []byte("\x00\x00far away")))
	if st := must(j.nodes[1].Stat("f")); st.Size != far+8 || st.Blocks > 1024 {
		t.Errorf("size %d in %d blocks", st.Size, st.Blocks)
	}
	j.release(handles[2])
}

func TestOwnersThatCannotOpenUseTheKeeper(t *testing.T) {
	want := noise(3, 100_000)
	for name, hide := range map[string]func(*job, *atomic.Bool){
		"no permission": func(_ *job, refuse *atomic.Bool) { refuse.Store(true) },
		"another file took the name": func(j *job, _ *atomic.Bool) {
			j.check(os.Rename(j.dirs[0]+"/f", j.dirs[0]+"/g"))
			j.check(os.WriteFile(j.dirs[0]+"/f", []byte("innocent"), 0o644))
			j.t.Cleanup(func() { j.expectStored("f", []byte("innocent")) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			var refuse atomic.Bool
			j := start(t, setup{nodes: 3, memory: 32 << 10, extent: 8 << 10, backingFault: func(_ int, op backing.Op, _ string) error {
				if op == backing.OpOpen && refuse.Load() {
					return unix.EACCES
				}
				return nil
			}})
			h := j.share(j.open(1, "f", os.O_RDWR|os.O_CREATE))
			j.check(os.Link(j.dirs[0]+"/f", j.dirs[0]+"/same"))
			hide(j, &refuse)
			c := columns{2, 100, want}
			j.check(c.write(h, 0, 7000))
			j.check(c.write(h, 1, 7000))
			j.expect(h, want)
			j.check(h.Sync())
			j.expectStored("same", want)
			j.release(h)
		})
	}
}

func TestAnUnlinkedFileIsNeverFlushed(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 64 << 10, background: true})
	h := j.share(j.open(0, "f", os.O_RDWR|os.O_CREATE))
	j.check(j.nodes[1].Unlink("f"))
	j.write(h, 65_000, noise(1, 1000))
	j.expect(h, append(make([]byte, 65_000), noise(1, 1000)...))
	j.release(h)
	j.eventually("the record ends", func() bool { return len(j.nodes[0].allFiles()) == 0 })
	if out := j.total().WritesOut; out != 0 || j.journal.has("f") {
		t.Errorf("%d flushes, or still in flight", out)
	}
}

func TestChangesFromOutsideAreSeenBetweenOpens(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 16 << 20, extent: 64 << 10})
	h := j.open(0, "f", os.O_RDWR|os.O_CREATE)
	j.write(h, 0, noise(1, 2<<20))
	j.expect(h, noise(1, 2<<20))
	j.release(h)
	for seed, size := range []int{2 << 20, 100, 3 << 20} {
		want := noise(uint64(seed+2), size)
		j.check(os.WriteFile(j.dirs[0]+"/f", want, 0o644))
		h := j.open(seed%2, "f", os.O_RDONLY)
		j.expect(h, want)
		j.release(h)
	}
}

func TestAFileCutShortFromOutsideIsNotReadAsZeros(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 64 << 10})
	j.check(os.WriteFile(j.dirs[0]+"/f", noise(1, 200_000), 0o644))
	h := j.open(0, "f", os.O_RDONLY)
	j.check(os.Truncate(j.dirs[0]+"/f", 10))
	if n, err := h.Read(layout.Identity, 100_000, make([]byte, 100)); err == nil {
		t.Errorf("read %d bytes that the file does not have", n)
	}
	_ = h.Release()
}

func TestSteadySmallReadsAreFetchedAheadUntilSomebodyWrites(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 64 << 20, extent: 256 << 10})
	want := noise(1, 4<<20)
	j.check(os.WriteFile(j.dirs[0]+"/f", want, 0o644))
	handles := j.openAll("f")
	got, before := make([]byte, 1000), j.nodes[0].cfg.Wire.Stats().MessagesSent
	read := func(off int) {
		must(handles[0].Read(layout.Identity, int64(off), got))
		j.check(differ(got, want[off:off+len(got)]))
	}
	for i := range 500 {
		read(i * 4000)
	}
	if sent := j.nodes[0].cfg.Wire.Stats().MessagesSent - before; sent > 50 {
		t.Errorf("500 reads took %d messages", sent)
	}
	copy(want[500*4000:], "news")
	j.write(handles[1], 500*4000, []byte("news"))
	read(500 * 4000)
	j.release(handles...)
}

// Writers stamp their own slots while others truncate, sync and read: nothing may hang or be torn.
func TestConcurrentCallsDoNotDeadlock(t *testing.T) {
	forSeeds(t, 4, func(t *testing.T, seed uint64) {
		const slot = 1024
		j := start(t, setup{nodes: 3, memory: 24 << 10, extent: 8 << 10})
		j.together(9, func(rank int) (err error) {
			r, n := rand.New(rand.NewPCG(seed, uint64(rank))), j.nodes[rank%3]
			stamp, got := slices.Repeat([]byte{byte(rank + 1)}, slot), make([]byte, slot)
			for round := 0; round < 6 && err == nil; round++ {
				h := must(n.Open("f", os.O_RDWR|os.O_CREATE, 0o644, OpenOptions{}))
				for step := 0; step < 15 && err == nil; step++ {
					off := int64(r.IntN(12)*9+rank) * slot
					switch op := r.IntN(20); {
					case op < 9:
						err = h.Write(layout.Identity, off, stamp)
					case op < 16:
						var n int
						if n, err = h.Read(layout.Identity, off, got); err == nil && n > 0 && !slices.Equal(got[:n], stamp) {
							err = differ(got[:n], make([]byte, slot))
						}
					case op < 17:
						err = h.Truncate(off)
					case op < 18:
						err = h.Drain()
					default:
						_, err = n.Stat("f")
					}
				}
				if released := h.Release(); err == nil {
					err = released
				}
			}
			return err
		})
		j.check(j.finish())
	})
}

// The owners are trimmed before the change is tried, and no epoch follows one that fails.
func TestAChangeThatIsRefusedLosesNoBytes(t *testing.T) {
	for op, try := range map[backing.Op]func(j *job, h *Handle) error{
		backing.OpAllocate: func(_ *job, h *Handle) error { return h.Allocate(unix.FALLOC_FL_ZERO_RANGE, 0, 1) },
		backing.OpStat: func(j *job, _ *Handle) error {
			_, err := j.nodes[1].Open("f", os.O_RDONLY, 0, OpenOptions{})
			return err
		},
	} {
		t.Run(string(op), func(t *testing.T) {
			var flushed, refused atomic.Bool
			j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 64 << 10, backingFault: func(_ int, at backing.Op, _ string) error {
				if at == backing.OpWrite {
					flushed.Store(true)
				}
				if at == op && flushed.Load() && !refused.Swap(true) {
					return unix.EOPNOTSUPP
				}
				return nil
			}})
			h, want := j.open(0, "f", os.O_RDWR|os.O_CREATE), noise(1, 5000)
			j.write(h, 0, want)
			if err := try(j, h); !errors.Is(err, unix.EOPNOTSUPP) {
				t.Fatalf("the change gave %v", err)
			}
			for off := 0; off < len(want); off += 100 { // so many runs that the flush fills the holes
				want[off]++
				j.write(h, int64(off), want[off:off+1])
			}
			j.check(h.Sync())
			j.expectStored("f", want)
			j.expect(h, want)
			j.release(h)
		})
	}
}
