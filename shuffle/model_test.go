package shuffle

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/jobtest"
	"github.com/lexfs/lexfs/internal/wire/wiretest"
	"github.com/lexfs/lexfs/layout"
)

var (
	seeds     = flag.Uint64("seeds", 0, "how many seeds each seeded test runs, instead of its few")
	firstSeed = flag.Uint64("first-seed", 1, "the first of them")
)

func forSeeds(t *testing.T, few uint64, run func(t *testing.T, seed uint64)) {
	if *seeds > 0 {
		few = *seeds
	}
	for seed := *firstSeed; seed < *firstSeed+few && !t.Failed(); seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { run(t, seed) })
	}
}

func randomSetup(r *rand.Rand) setup {
	extent := []int64{4096, 4096, 5000, 8 << 10, 16 << 10, 72 << 10}[r.IntN(6)]
	return setup{
		nodes: 1 + r.IntN(4), extent: extent, memory: extent * []int64{1, 3, 8, 256}[r.IntN(4)],
		background: r.IntN(3) == 0, spill: r.IntN(3) == 0,
	}
}

// wrongError is an answer that differs from the model's, as opposed to an error that lexfs reported.
type wrongError struct{ error }

func (w wrongError) Unwrap() error { return w.error }

// model drives one file with random calls from every node, and holds the bytes that it must have.
type model struct {
	*job
	r       *rand.Rand
	path    string
	span    int64
	bytes   []byte
	before  []byte          // as they were before the last call
	handles []*Handle       // two for each node; nil while closed
	strides []layout.Stride // for each handle, the runs that it has yet to write in a steady pattern
}

func newModel(j *job, r *rand.Rand, path string) *model {
	return &model{job: j, r: r, path: path, span: 12 * j.nodes[0].cfg.Extent, handles: make([]*Handle, 2*len(j.nodes)), strides: make([]layout.Stride, 2*len(j.nodes))}
}

// view returns a random view within the span, and the offset of each of its bytes.
func (m *model) view() (v *layout.View, packed int64, offsets []int64) {
	off, length := m.r.Int64N(m.span), 1+m.r.Int64N(m.span>>m.r.IntN(12))
	count, step := int64(1), length
	v, packed = layout.Identity, off
	if m.r.IntN(2) == 0 {
		length = 1 + m.r.Int64N(600)
		step = length + m.r.Int64N(3*length)
		count = 1 + m.r.Int64N(min(m.span/2/step, 300))
		v, packed = must(layout.Repeat(must(layout.Run(off, length)), count, step)), 0
	}
	for run := range count {
		for i := range length {
			offsets = append(offsets, off+run*step+i)
		}
	}
	return v, packed, offsets
}

func (m *model) resize(size int64) {
	m.bytes = append(m.bytes[:min(size, int64(len(m.bytes)))], make([]byte, max(size-int64(len(m.bytes)), 0))...)
}

func (m *model) step() (err error) {
	slot := m.r.IntN(len(m.handles))
	node, h := m.nodes[slot/2], m.handles[slot]
	if h == nil {
		flags := os.O_RDWR | os.O_CREATE
		if m.r.IntN(10) == 0 {
			flags, m.bytes = flags|os.O_TRUNC, nil
		}
		m.handles[slot], err = node.Open(m.path, flags, 0o644, OpenOptions{})
		return err
	}
	switch op := m.r.IntN(100); {
	case op < 15:
		return m.writeInSteps(h, &m.strides[slot])
	case op < 28:
		return m.write(h.Write)
	case op < 35:
		return m.write(func(v *layout.View, packed int64, p []byte) error { return writeThroughPipe(h, v, packed, p) })
	case op < 52:
		return m.read(h.Read)
	case op < 60:
		return m.read(func(v *layout.View, packed int64, p []byte) (int, error) { return readThroughPipe(h, v, packed, p) })
	case op < 64:
		return m.readInSteps(h)
	case op < 69:
		return m.append(h)
	case op < 74:
		m.resize(m.r.Int64N(m.span))
		return h.Truncate(int64(len(m.bytes)))
	case op < 76:
		return m.allocate(h)
	case op < 83:
		return m.stat(node, h)
	case op < 87:
		return h.Close()
	case op < 90:
		if err := h.Sync(); err != nil {
			return err
		}
		return m.compareStored()
	case op < 92:
		from := m.path
		if err := node.Rename(from, from+"r", 0); err != nil {
			return err
		}
		m.path += "r"
		return m.compareStored()
	}
	m.handles[slot] = nil
	return h.Release()
}

func (m *model) write(write func(*layout.View, int64, []byte) error) error {
	v, packed, offsets := m.view()
	p := noise(m.r.Uint64(), len(offsets))
	m.resize(max(offsets[len(offsets)-1]+1, int64(len(m.bytes))))
	for i, off := range offsets {
		m.bytes[off] = p[i]
	}
	return write(v, packed, p)
}

// writeInSteps carries on a steady stride, and leaves its last writes in a batch for the next calls to meet.
func (m *model) writeInSteps(h *Handle, s *layout.Stride) error {
	for range 12 {
		if s.Count == 0 {
			*s = layout.Stride{Off: m.r.Int64N(m.span), Len: 1 + m.r.Int64N(200), Count: 60}
			s.Step = s.Len * (1 + m.r.Int64N(4))
		}
		p := noise(m.r.Uint64(), int(s.Len))
		m.before = slices.Clone(m.bytes)
		m.resize(max(s.Off+s.Len, int64(len(m.bytes))))
		copy(m.bytes[s.Off:], p)
		if err := h.Write(layout.Identity, s.Off, p); err != nil {
			return err
		}
		s.Off, s.Count = s.Off+s.Step, s.Count-1
		awaitClaims(h)
	}
	if h.out.pending.Load() > 0 {
		batchedSteps.Add(1)
	}
	return nil
}

var batchedSteps atomic.Int64

func (m *model) read(read func(*layout.View, int64, []byte) (int, error)) error {
	v, packed, offsets := m.view()
	var want []byte
	for _, off := range offsets {
		if off < int64(len(m.bytes)) {
			want = append(want, m.bytes[off])
		}
	}
	got := noise(0, len(offsets))
	n, err := read(v, packed, got)
	if err != nil {
		return err
	}
	return wrong(fmt.Sprint("read at ", offsets[0]), got[:n], want)
}

// readInSteps reads as a rank does that takes its runs one by one.
func (m *model) readInSteps(h *Handle) error {
	got := make([]byte, 1+m.r.IntN(200))
	step, size := int64(len(got)*(1+m.r.IntN(3))), int64(len(m.bytes))
	for off, left := m.r.Int64N(4)*m.span/4, 24; left > 0; off, left = off+step, left-1 {
		n, err := h.Read(layout.Identity, off, got)
		if err == nil {
			err = wrong(fmt.Sprint("step at ", off), got[:n], m.bytes[min(off, size):min(off+int64(len(got)), size)])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *model) append(h *Handle) error {
	p := noise(m.r.Uint64(), 1+m.r.IntN(int(m.span)>>(2+m.r.IntN(8))))
	want := int64(len(m.bytes))
	m.bytes = append(m.bytes, p...)
	off, err := h.Append(p)
	if err == nil && off != want {
		return wrongError{fmt.Errorf("appended at %d, not %d", off, want)}
	}
	return err
}

func (m *model) allocate(h *Handle) error {
	off, n, size := m.r.Int64N(m.span), 1+m.r.Int64N(m.span/4), int64(len(m.bytes))
	mode := []uint32{0, unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE}[m.r.IntN(2)]
	err := h.Allocate(mode, off, n)
	switch {
	case errors.Is(err, unix.EOPNOTSUPP):
		return nil
	case mode == 0:
		m.resize(max(size, off+n))
	default:
		clear(m.bytes[min(off, size):min(off+n, size)])
	}
	return err
}

func (m *model) stat(node *Node, h *Handle) error {
	byHandle, err := h.Stat()
	if err != nil {
		return err
	}
	byPath, err := node.Stat(m.path)
	if want := int64(len(m.bytes)); err == nil && (byPath.Size != want || byHandle.Size != want) {
		return wrongError{fmt.Errorf("the size is %d by path and %d by handle, not %d", byPath.Size, byHandle.Size, want)}
	}
	return err
}

func (m *model) compareStored() error {
	f, err := os.Open(filepath.Join(m.dirs[0], m.path))
	if err != nil {
		return wrongError{err}
	}
	defer f.Close()
	_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
	got, err := io.ReadAll(f)
	if err != nil {
		return wrongError{err}
	}
	return wrong("the backing file", got, m.bytes)
}

func wrong(what string, got, want []byte) error {
	if err := differ(got, want); err != nil {
		return wrongError{fmt.Errorf("%s: %w", what, err)}
	}
	return nil
}

// run stops at the first error, and closes the file.
func (m *model) run(steps int) (err error) {
	for i := 0; i < steps && err == nil; i++ {
		m.before = slices.Clone(m.bytes)
		if err = m.step(); err != nil {
			err = fmt.Errorf("%s, step %d: %w", m.path, i, err)
		}
	}
	for _, h := range m.handles {
		if h != nil {
			err = errors.Join(err, h.Release())
		}
	}
	return err
}

// runModels drives two files at once, so that they compete for memory.
func runModels(j *job, seed uint64, steps int) (models []*model, errs []error) {
	var wg sync.WaitGroup
	errs = make([]error, 2)
	for i := range errs {
		m := newModel(j, rand.New(rand.NewPCG(seed, uint64(i+1))), fmt.Sprintf("file%d.%d", seed, i))
		models = append(models, m)
		wg.Go(func() { errs[i] = m.run(steps) })
	}
	wg.Wait()
	return models, errs
}

func checkModels(t *testing.T, seed uint64, dirs []string) {
	s := randomSetup(rand.New(rand.NewPCG(seed, 0)))
	s.dirs = dirs
	j := start(t, s)
	models, errs := runModels(j, seed, 150)
	j.check(errors.Join(errs...))
	j.check(j.finish())
	for _, m := range models {
		j.check(m.compareStored())
		if j.journal.has(m.path) {
			t.Errorf("%s is still in flight", m.path)
		}
	}
}

func TestRandomCallsAgreeWithAByteArray(t *testing.T) {
	forSeeds(t, 12, func(t *testing.T, seed uint64) { checkModels(t, seed, nil) })
	if *seeds == 0 && batchedSteps.Load() == 0 {
		t.Error("no write was ever left in a batch")
	}
}

func TestRandomCallsAgreeOverIncoherentCaches(t *testing.T) {
	dirs := jobtest.Gluster(t, 4)
	forSeeds(t, 6, func(t *testing.T, seed uint64) { checkModels(t, seed, dirs) })
}

// Each seed fails one kind of backing call now and then, drops connections, or both. No answer may be
// wrong, and a file that is not exactly right must be known as lost.
func TestFaultsAreNeverSilent(t *testing.T) {
	var right, reported, claimedAmidDrops, claimedAmidFaults atomic.Int64
	forSeeds(t, 40, func(t *testing.T, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 0))
		s := randomSetup(r)
		s.extent = min(s.extent, 16<<10)
		ops := []backing.Op{backing.OpOpen, backing.OpRead, backing.OpWrite, backing.OpTruncate, backing.OpAllocate, backing.OpSync, backing.OpClose, backing.OpStat, backing.OpName, ""}
		op, cause := ops[seed%uint64(len(ops))], []error{unix.EIO, unix.ENOSPC, unix.EDQUOT, io.ErrShortWrite}[r.IntN(4)]
		rarity, drops := 2<<r.IntN(6), op == "" || r.IntN(4) == 0
		var mu sync.Mutex
		chance := func(oneIn int) bool {
			mu.Lock()
			defer mu.Unlock()
			return r.IntN(oneIn) == 0
		}
		s.backingFault = func(_ int, at backing.Op, _ string) error {
			if at == op && chance(rarity) {
				return cause
			}
			return nil
		}
		if drops {
			s.network = wiretest.NewFlaky(seed, 256<<10)
		}
		j := start(t, s)
		models, errs := runModels(j, seed, 60)
		lost := j.finish()
		for _, n := range j.nodes {
			if op == "" {
				claimedAmidDrops.Add(n.Stats().Total.WritesClaimed)
			} else {
				claimedAmidFaults.Add(n.Stats().Total.WritesClaimed)
			}
		}
		for i, m := range models {
			switch {
			case errors.As(errs[i], &wrongError{}):
				t.Fatalf("%v faults at %q: %v", cause, op, errs[i])
			case (op == "" || op == backing.OpWrite && cause == io.ErrShortWrite) && (errs[i] != nil || lost != nil): //nolint:errorlint // as chosen above
				t.Fatalf("a fault that loses nothing failed the job: %v", errors.Join(errs[i], lost))
			case j.lists(m.path):
				reported.Add(1)
			case errs[i] != nil:
				// The job would exit 0, so the call that failed must have been made whole or not at all.
				err := m.compareStored()
				if m.bytes = m.before; err != nil && (len(m.bytes) > 0 || !errors.Is(err, os.ErrNotExist)) {
					j.check(m.compareStored())
				}
				right.Add(1)
			default:
				j.check(m.compareStored())
				right.Add(1)
			}
		}
	})
	t.Logf("%d files ended right, and %d with a reported failure", right.Load(), reported.Load())
	if *seeds == 0 && (right.Load() == 0 || reported.Load() == 0) {
		t.Error("the seeds do not reach both ends")
	}
	if *seeds == 0 && (claimedAmidDrops.Load() == 0 || claimedAmidFaults.Load() == 0) {
		t.Errorf("%d writes used claims amid lost connections, and %d amid the backing's faults", claimedAmidDrops.Load(), claimedAmidFaults.Load())
	}
}

// lists reports whether any live node has the file as lost.
func (j *job) lists(path string) bool {
	for i, n := range j.nodes {
		for _, f := range n.Failures() {
			if f.Path == path && !j.dead[i] {
				return true
			}
		}
	}
	return false
}
