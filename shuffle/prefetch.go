package shuffle

import (
	"sync"

	"github.com/lexfs/lexfs/layout"
)

// prefetch turns a handle's small reads at a steady step into one read of many runs. It is used only
// under a lease, and what it holds is good only for that version of the lease.
type prefetch struct {
	mu       sync.Mutex
	last     layout.Stride // the previous read, and the step that led to it
	window   layout.Stride // the runs in chunk
	version  uint64
	chunk    *[]byte
	hits     int64 // in this window
	ambition int64 // runs in the next one
}

const firstWindow = 16

// read reports whether it has filled p.
func (a *prefetch) read(f *file, version uint64, off int64, p []byte) (bool, error) {
	length, room := int64(len(p)), int64(f.node.shares.chunk)
	if length > room/8 || !a.mu.TryLock() {
		return false, nil
	}
	defer a.mu.Unlock()
	previous := a.last
	a.last = layout.Stride{Off: off, Len: length, Step: off - previous.Off}
	if a.version == version && a.take(off, p) {
		return true, nil
	}

	// Rows come in planes, with a jump between them, so a step that has paid outlives one odd read.
	step, paid := a.window.Step, a.window.Len == length && a.hits > 1 && 4*a.hits >= a.window.Count
	if paid {
		a.ambition *= 2
	} else if step, a.ambition = a.last.Step, firstWindow; previous.Len != length || previous.Step != step || step < length {
		a.hits = 0
		return false, nil
	}
	a.ambition = min(a.ambition, room/length)
	count := min(a.ambition, (f.size.Load()-off-length)/step+1)
	if a.chunk == nil {
		a.chunk = f.node.windows.tryTake()
	}
	run, _ := layout.Run(off, length) // within the file
	view, err := layout.Repeat(run, count, step)
	if a.chunk == nil || err != nil {
		return false, nil
	}
	n, err := f.read(view, 0, (*a.chunk)[:count*length], false)
	a.window, a.version, a.hits = layout.Stride{Off: off, Len: length, Step: step, Count: int64(n) / length}, version, 0
	return a.take(off, p), err
}

func (a *prefetch) take(off int64, p []byte) bool {
	w := a.window
	if w.Count == 0 || off < w.Off {
		return false
	}
	run, within := (off-w.Off)/w.Step, (off-w.Off)%w.Step
	if run >= w.Count || within+int64(len(p)) > w.Len {
		return false
	}
	copy(p, (*a.chunk)[run*w.Len+within:])
	a.hits++
	return true
}

func (a *prefetch) drop(n *Node) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.chunk != nil {
		n.windows.give(a.chunk)
	}
	a.chunk, a.window = nil, layout.Stride{}
}
