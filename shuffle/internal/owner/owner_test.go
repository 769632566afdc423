package owner

import (
	"bytes"
	"errors"
	"io"
	"math"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/buffer"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
	"github.com/lexfs/lexfs/shuffle/internal/spill"
)

const size = 256 << 10 // of an extent

// disk is the backing file and the record of an owner's File.
type disk struct {
	*testing.T
	*File
	info proto.Info

	mu            sync.Mutex
	bytes         []byte
	writes        []int64 // the offset of each
	written, read int
	readErr, err  error
	recalled      []uint64
}

// run gives a test an owner with room for some extents, on a clock of its own.
func run(t *testing.T, extents int64, test func(open func(contents []byte) *disk)) {
	synctest.Test(t, func(t *testing.T) {
		var tasks parallel.Tasks
		o := New(Config{Memory: extents * buffer.Cost(size), Scratch: 64 << 10, Strides: 4, Tasks: &tasks})
		test(func(contents []byte) *disk {
			d := &disk{T: t, bytes: slices.Clone(contents), info: proto.Info{
				Epoch: 1, Placement: layout.Striped(size, 1, 0, nil), Size: int64(len(contents)), Start: proto.Measure{Size: int64(len(contents)), Links: 1, Aged: true},
			}}
			d.File = o.NewFile(d, d, new(meter.Meter))
			return d
		})
		tasks.Close()
		if o.Close(); o.MemoryUsed() != 0 || o.claimed.Load() != 0 || len(o.cache) != 0 {
			t.Errorf("%d bytes, %d strides and %d cached files are left", o.MemoryUsed(), o.claimed.Load(), len(o.cache))
		}
	})
}

func (d *disk) Info() *proto.Info    { return &d.info }
func (d *disk) Err() error           { return d.err }
func (d *disk) Fail(err error) error { d.err = err; return err }
func (d *disk) Commit(bool) error    { return nil }

func (d *disk) Recall(_ int, serial uint64) error {
	d.recalled = append(d.recalled, serial)
	return nil
}

func (d *disk) ReadAt(p []byte, off int64) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.readErr != nil {
		return 0, d.readErr
	}
	n, err := bytes.NewReader(d.bytes).ReadAt(p, off)
	d.read += n
	return n, err
}

func (d *disk) WriteAt(p []byte, off int64, _ bool) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.bytes = append(d.bytes, make([]byte, max(int(off)+len(p)-len(d.bytes), 0))...)
	d.writes, d.written = append(d.writes, off), d.written+len(p)
	return copy(d.bytes[off:], p), nil
}

// payload is a Source and a Sink.
type payload struct{ bytes []byte }

func (p *payload) Next(n int) ([]byte, error) {
	next := p.bytes[:min(n, len(p.bytes))]
	if p.bytes = p.bytes[len(next):]; len(next) == 0 {
		return nil, io.ErrUnexpectedEOF
	}
	return next, nil
}

func (p *payload) Read(parts [][]byte) (n int, err error) {
	for _, part := range parts {
		next, _ := p.Next(len(part))
		n += copy(part, next)
	}
	return n, nil
}

func (p *payload) Room(n int) ([]byte, error) { return p.Next(n) }

func (p *payload) Write(parts [][]byte) error {
	copy(p.bytes, bytes.Join(parts, nil))
	return nil
}

func message(flags proto.Flags, extent int64, s layout.Stride) *proto.Message {
	return &proto.Message{Flags: flags, Fragments: []layout.Fragment{{Extent: extent, Runs: []layout.Stride{s}, Len: int(s.Bytes())}}}
}

// column returns the runs of one of some ranks that interleave in an extent.
func column(rank, ranks, run int64) layout.Stride {
	return layout.Stride{Off: rank * run, Len: run, Step: ranks * run, Count: size / ranks / run}
}

var whole = column(0, 1, size)

// fill writes one value to some runs, and returns how many bytes the owner took.
func (d *disk) fill(flags proto.Flags, extent int64, s layout.Stride, value byte) int {
	done, _, err := d.Write(0, message(flags, extent, s), &payload{bytes.Repeat([]byte{value}, int(s.Bytes()))})
	if err != nil {
		d.Error(err)
	}
	return done
}

func (d *disk) get(extent int64, s layout.Stride) ([]byte, error) {
	got := make([]byte, s.Bytes())
	_, err := d.Read(message(proto.OfBlock, extent, s), &payload{got})
	return got, err
}

func TestAFullExtentIsFlushedInOneWriteAndAPartialOneWaits(t *testing.T) {
	run(t, 4, func(open func([]byte) *disk) {
		d := open(nil)
		defer d.Forget()
		d.fill(0, 1, column(0, 2, 512), 1)
		d.fill(0, 2, column(0, 2, 512), 1)
		d.fill(0, 1, column(1, 2, 512), 2)
		synctest.Wait()
		if d.mu.Lock(); !slices.Equal(d.writes, []int64{size}) || d.read != 0 {
			d.Errorf("writes at %v, and %d bytes read", d.writes, d.read)
		}
		d.mu.Unlock()
		time.Sleep(dirtyAge + 3*sweepEvery)
		if synctest.Wait(); len(d.bytes) != 3*size-512 || d.owner.MemoryUsed() != 0 {
			d.Errorf("later the file has %d bytes, and %d are in memory", len(d.bytes), d.owner.MemoryUsed())
		}
	})
}

func TestAPayloadThatIsCutOffDirtiesOnlyWhatCame(t *testing.T) {
	run(t, 4, func(open func([]byte) *disk) {
		old := bytes.Repeat([]byte{9}, size)
		d := open(old)
		defer d.Forget()
		done, end, err := d.Write(0, message(0, 0, column(1, 2, 1024)), &payload{make([]byte, 1500)})
		clear(old[1024:2048])
		clear(old[3072 : 3072+476])
		if err = errors.Join(err, d.Drain(true)); done != 1500 || end != 3072+476 || err != nil || !bytes.Equal(d.bytes, old) {
			d.Errorf("%d bytes were applied, up to %d: %v", done, end, err)
		}
	})
}

func TestRanksThatTakeTurnsDoNotRewriteTheExtent(t *testing.T) {
	run(t, 4, func(open func([]byte) *disk) {
		d := open(nil)
		defer d.Forget()
		for rank := range int64(4) {
			d.fill(0, 0, column(rank, 4, 4096), 1)
			_ = d.Drain(false)
		}
		if d.written != size || d.read != 0 || bytes.Contains(d.bytes, []byte{0}) {
			d.Errorf("%d bytes written and %d read", d.written, d.read)
		}
	})
}

func TestHolesThatCannotBeReadAreLeftAlone(t *testing.T) {
	for _, readErr := range []error{nil, unix.EIO} {
		run(t, 4, func(open func([]byte) *disk) {
			d := open(bytes.Repeat([]byte{9}, size))
			defer d.Forget()
			d.readErr = readErr
			d.fill(0, 0, column(0, 2, 1), 1)
			if err := d.Drain(false); err != nil || !bytes.Equal(d.bytes, bytes.Repeat([]byte{1, 9}, size/2)) || (len(d.writes) == 1) != (readErr == nil) {
				d.Errorf("with reads that give %v: %d writes: %v", readErr, len(d.writes), err)
			}
		})
	}
}

func TestWithoutMemoryAWriteIsTurnedAwayAndTheLowestWaiterGoesFirst(t *testing.T) {
	run(t, 1, func(open func([]byte) *disk) {
		d := open(nil)
		defer d.Forget()
		d.fill(0, 1, column(0, 2, 512), 1)
		if done := d.fill(0, 2, whole, 1); done != 0 {
			d.Errorf("%d bytes were taken with no memory for them", done)
		}
		var senders sync.WaitGroup
		for _, extent := range []int64{4, 2, 3} {
			senders.Go(func() { d.fill(proto.MayWait, extent, whole, 1) })
			synctest.Wait()
		}
		d.fill(0, 1, column(1, 2, 512), 1)
		senders.Wait()
		if synctest.Wait(); !slices.Equal(d.writes, []int64{size, 2 * size, 3 * size, 4 * size}) {
			d.Errorf("writes at %v", d.writes)
		}
	})
}

func TestAWaiterDoesNotDependOnAnotherRank(t *testing.T) {
	run(t, 1, func(open func([]byte) *disk) {
		d := open(nil)
		defer d.Forget()
		d.fill(0, 1, column(0, 2, 512), 1)
		began := time.Now()
		d.fill(proto.MayWait, 2, column(0, 2, 512), 1)
		if total, _, _ := d.meter.Read(); total.PartialFlushes != 1 || time.Since(began) > maxPatience {
			d.Errorf("%d partial flushes after %v on the test's clock", total.PartialFlushes, time.Since(began))
		}
	})
}

func TestAnUnchangedFileIsLoadedOnce(t *testing.T) {
	run(t, 8, func(open func([]byte) *disk) {
		readAll := func(value byte, change func(*proto.Measure)) (loaded int) {
			d := open(bytes.Repeat([]byte{value}, 3*size))
			defer d.Forget()
			change(&d.info.Start)
			for extent := range int64(3) {
				if got, err := d.get(extent, whole); err != nil || !bytes.Equal(got, d.bytes[:size]) {
					d.Errorf("extent %d holds %d and not %d: %v", extent, got[0], value, err)
				}
			}
			time.Sleep(time.Minute)
			return d.read
		}
		same, modified, recent := func(*proto.Measure) {}, func(m *proto.Measure) { m.Changed++ }, func(m *proto.Measure) { m.Aged = false }
		got := []int{readAll(1, same), readAll(1, same), readAll(2, modified), readAll(3, recent), readAll(4, recent)}
		if !slices.Equal(got, []int{3 * size, 0, 3 * size, 3 * size, 3 * size}) {
			t.Errorf("the opens loaded %v bytes", got)
		}
	})
}

func TestAFailedLoadFailsOnlyItsRead(t *testing.T) {
	run(t, 4, func(open func([]byte) *disk) {
		d := open(bytes.Repeat([]byte{9}, size))
		defer d.Forget()
		d.readErr = unix.EIO
		_, first := d.get(0, whole)
		d.readErr = nil
		if got, second := d.get(0, whole); !errors.Is(first, unix.EIO) || second != nil || !bytes.Equal(got, d.bytes) {
			d.Errorf("%v, and then %v", first, second)
		}
	})
}

func TestClaims(t *testing.T) {
	run(t, 4, func(open func([]byte) *disk) {
		d := open(nil)
		defer d.Forget()
		claim := func(node int, serial uint64, rank int64) bool {
			return d.Claim(node, serial, message(0, 0, column(rank, 8, 64)))
		}
		if !claim(1, 10, 1) || !claim(2, 20, 2) || claim(3, 30, 1) || !claim(0, 40, 0) || !claim(3, 50, 3) || claim(3, 60, 4) {
			d.Fatal("a claim must be granted unless another has its bytes, or there are more than four strides")
		}
		d.fill(0, 0, column(7, 8, 64), 1)
		d.fill(0, 0, column(0, 8, 64), 1)
		d.fill(proto.Batched, 0, column(1, 8, 64), 1)
		if len(d.recalled) > 0 {
			d.Fatalf("%v were recalled for nothing", d.recalled)
		}
		d.fill(0, 0, column(2, 8, 64), 1)
		_, _ = d.get(0, column(0, 4, 128))
		d.fill(proto.AtEnd, 0, column(6, 8, 64), 1)
		if !slices.Equal(d.recalled, []uint64{20, 10, 40, 50}) {
			d.Errorf("%v were recalled", d.recalled)
		}
	})
}

func TestABurstGoesToTheSpillFileAndNotToTheBacking(t *testing.T) {
	run(t, 2, func(open func([]byte) *disk) {
		d := open(nil)
		defer d.Forget()
		d.owner.memory.cfg.Background = true
		d.owner.cfg.Spill, _ = spill.Create(d.TempDir(), 100, func(err error) { d.Error(err) })
		defer d.owner.cfg.Spill.Close()
		var want []byte
		for extent := range int64(8) {
			d.fill(proto.MayWait, extent, whole, byte(extent))
			want = append(want, bytes.Repeat([]byte{byte(extent)}, size)...)
		}
		d.fill(proto.MayWait, 0, layout.Stride{Len: 1, Step: 1, Count: 1}, 9)
		want[0] = 9
		if synctest.Wait(); d.written > 0 {
			d.Errorf("%d bytes went to the backing during the burst", d.written)
		}
		if got, err := d.get(0, whole); err != nil || !bytes.Equal(got, want[:size]) {
			d.Errorf("a read misses spilled bytes: %v", err)
		}
		if err := d.Drain(true); err != nil || !bytes.Equal(d.bytes, want) || d.written != len(want) {
			d.Errorf("the drain wrote %d bytes: %v", d.written, err)
		}
	})
}

// A node that is closing waits for its tasks, and one of them may be waiting for memory.
func TestMemoryIsStillFreedWhileTheNodeCloses(t *testing.T) {
	run(t, 1, func(open func([]byte) *disk) {
		d := open(nil)
		defer d.Forget()
		d.fill(0, 1, column(0, 2, 512), 1)
		d.owner.cfg.Tasks.Go(func() { d.fill(proto.MayWait, 2, whole, 1) })
		hung := time.AfterFunc(time.Minute, func() {
			d.Error("the task never got its buffer")
			d.Discard(0)
		})
		defer hung.Stop()
		d.owner.cfg.Tasks.Close()
	})
}

func TestPreparedBuffersServeTheFirstWritesWithinTheBudget(t *testing.T) {
	run(t, 16, func(open func([]byte) *disk) {
		d := open(nil)
		d.owner.Prepare(size, buffer.Cost(size))
		m, prepared := d.owner.memory, 2*buffer.Cost(size)
		if m.mapped != buffer.Cost(size) {
			t.Errorf("%d bytes are mapped, want the one buffer that was allowed", m.mapped)
		}
		d.owner.Prepare(size, math.MaxInt64)
		if m.mapped != prepared || d.owner.MemoryUsed() != 0 {
			t.Errorf("%d bytes are mapped and %d used, want an eighth of the budget and none", m.mapped, d.owner.MemoryUsed())
		}
		for extent := range int64(2) {
			if _, err := d.Reserve(proto.Room{Extent: extent, Len: size}); err != nil {
				t.Fatal(err)
			}
		}
		if m.mapped != prepared || d.owner.MemoryUsed() != prepared {
			t.Errorf("%d bytes are mapped and %d used, want the prepared %d", m.mapped, d.owner.MemoryUsed(), prepared)
		}
		d.Forget()
	})
}
