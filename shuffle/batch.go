package shuffle

import (
	"sync"
	"time"

	"github.com/lexfs/lexfs/layout"
)

// batchAge is how long a write may wait in a batch that does not fill.
const batchAge = 50 * time.Millisecond

// batch is a file's small writes from this node, in the order in which they were made.
type batch struct {
	chunk     *[]byte
	used      int
	fragments []fragment
	runs      []layout.Stride
	timer     *time.Timer
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// sessionOfWrite returns what a write by h is tagged with: 0 if owners need not check it for overlaps.
func (f *file) sessionOfWrite(h *Handle) uint32 {
	if !f.node.cfg.Session {
		return 0
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.sessionLocked(h)
}

func (f *file) sessionLocked(h *Handle) uint32 {
	if h.blocks || !f.node.cfg.Session || f.node.cfg.Nodes == 1 || f.info().Unchecked {
		return 0
	}
	f.unended = true
	return f.session
}

// addToBatch copies a write into the file's batch, if it may wait there.
func (h *Handle) addToBatch(fragments []layout.Fragment, p []byte) bool {
	f := h.file
	n := f.node
	runs := 0
	for i := range fragments {
		runs += len(fragments[i].Runs)
	}
	if !h.blocks && !n.cfg.Session || h.synced || len(p) > n.shares.chunk/4 || runs > maxStrides/4 {
		return false
	}
	for {
		f.mu.Lock()
		if f.info().Unbatched && !h.blocks || f.batch == nil && !f.startBatch() {
			f.mu.Unlock()
			return false
		}
		if b := f.batch; b.used+len(p) <= n.shares.chunk && len(b.runs)+runs <= maxStrides {
			b.add(fragments, p, h.id, f.sessionLocked(h))
			f.mu.Unlock()
			return true
		}
		full := f.batch
		f.mu.Unlock()
		if f.send(full) != nil {
			return false
		}
	}
}

// startBatch needs f.mu.
func (f *file) startBatch() bool {
	chunk := f.node.batches.tryTake()
	if chunk == nil {
		return false
	}
	b := batches.Get().(*batch)
	*b = batch{chunk: chunk, fragments: b.fragments[:0], runs: b.runs[:0]}
	b.timer = time.AfterFunc(batchAge, func() {
		f.node.spawn(func() { _ = f.send(b) }) // an error sticks to the file
	})
	f.batch = b
	return true
}

func (b *batch) add(fragments []layout.Fragment, p []byte, handle, session uint32) {
	for _, cut := range fragments {
		b.runs = append(b.runs, cut.Runs...)
		cut.Runs, cut.At = b.runs[len(b.runs)-len(cut.Runs):], cut.At+b.used
		b.fragments = append(b.fragments, fragment{cut, handle, session})
	}
	b.used += copy((*b.chunk)[b.used:], p)
}

// deliver returns when the owners have every write that has returned on this node.
func (f *file) deliver() error {
	f.mu.Lock()
	waiting := f.batch != nil || f.inTransit > 0
	f.mu.Unlock()
	if waiting {
		return f.send(nil)
	}
	return f.err()
}

// send delivers the file's batch, unless only is set and is no longer that batch. Meanwhile other
// handles fill the next.
func (f *file) send(only *batch) error {
	f.sending.Lock()
	defer f.sending.Unlock()
	f.mu.Lock()
	b := f.batch
	if b == nil || only != nil && b != only {
		f.mu.Unlock()
		return f.err()
	}
	f.batch = nil
	f.inTransit++
	f.mu.Unlock()

	b.timer.Stop()
	t := newTransfer()
	for _, fr := range b.fragments {
		t.add(f, fr, *b.chunk)
	}
	if err := t.write(f); err != nil {
		_ = f.fail(err)
	}
	t.done()
	f.node.batches.give(b.chunk)
	batches.Put(b)

	f.mu.Lock()
	f.inTransit--
	f.mu.Unlock()
	return f.err()
}

// endSession delivers this node's writes, and has the owners forget which ranges they covered.
func (f *file) endSession() error {
	f.ending.Lock()
	defer f.ending.Unlock()
	f.mu.Lock()
	ended, unended := f.session, f.unended
	f.session++
	f.unended = unended && f.writing > 0 // a write in progress may reach its owner after the session has ended
	f.mu.Unlock()
	if err := f.deliver(); err != nil || !unended {
		return err
	}
	if _, err := homeEndSession.ask(f.node, f.id, ended); err != nil {
		return f.failNow(err)
	}
	return f.err()
}
