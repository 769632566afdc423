package shuffle

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
	"github.com/lexfs/lexfs/shuffle/internal/transfer"
)

const (
	// batchAge is how long a write may wait in a batch that does not fill.
	batchAge = 50 * time.Millisecond
	// smallBatch fits in a processor's cache, and is large enough that its message costs little.
	smallBatch = 256 << 10
	// maxInFlight is how many batches of one handle may be on their way.
	maxInFlight = 4
)

// outbox holds the writes of one handle that have returned and have not reached their owners.
type outbox struct {
	handle  *Handle
	pending atomic.Int32 // batches that are filling or on their way

	mu       sync.Mutex
	filling  *batch
	inFlight [maxInFlight]delivery // the latest first
	sentTo   int64                 // no batch on its way has bytes past this offset
	timer    *time.Timer
	claims
}

// batch is some writes, in the order in which they were made.
type batch struct {
	chunk     *[]byte
	used      int
	lo, hi    int64
	fragments []layout.Fragment
	runs      []layout.Stride
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// A delivery is closed when a batch, and every earlier one of its handle, is with its owners or has
// failed the file. It is nil if there was none.
type delivery chan struct{}

func (d delivery) wait() {
	if d != nil {
		<-d
	}
}

// add copies a write into a batch, if it may wait there: because it is to a block, or lies in a claim.
func (o *outbox) add(t *transfer.Transfer, v *layout.View, packed int64, p []byte) bool {
	h, f := o.handle, o.handle.file
	size := min(smallBatch, f.node.shares.Chunk)
	if h.synced || f.node.cfg.Nodes == 1 || f.Info().Exclusive || !h.blocks && (v != layout.Identity || len(p) > size/4) {
		return false
	}
	if len(p) > size/4 {
		// A large write is worth a copy only to overlap its transfer with the next one.
		if size = max(size, len(p)); size > f.node.shares.Chunk || !f.hasIdleProcessors() {
			return false
		}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if !h.blocks && !o.claimed(packed, int64(len(p))) || t.Fit(v, packed, len(p)) < len(p) {
		return false
	}
	fragments, strides := t.Cut(v, packed, len(p)), 0
	for i := range fragments {
		strides += len(fragments[i].Runs)
	}
	if b := o.filling; b != nil && (b.used+len(p) > len(*b.chunk) || len(b.runs)+strides > proto.MaxStrides) {
		o.sendLocked()
	}
	if o.filling == nil && !o.start(size) {
		return false
	}
	if o.filling.add(f.extent, fragments, p); !h.blocks {
		f.claimed.Add(1)
	}
	if f.reached(&fragments[len(fragments)-1]); o.filling.used+len(p) > len(*o.filling.chunk) {
		o.sendLocked()
	}
	return true
}

// hasIdleProcessors reports whether this node has more processors than the file has handles on it.
// Otherwise the other handles already keep the processors and the network busy.
func (f *file) hasIdleProcessors() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.handles) < processors
}

var processors = runtime.NumCPU()

// start begins a batch. If there is no memory for one, this handle's own may give some back.
func (o *outbox) start(size int) bool {
	f := o.handle.file
	chunk := f.node.batches.Take(size)
	if chunk == nil {
		o.inFlight[0].wait()
		if chunk = f.node.batches.Take(size); chunk == nil {
			return false
		}
	}
	b := batches.Get().(*batch)
	*b = batch{chunk: chunk, lo: layout.Identity.Len(), fragments: b.fragments[:0], runs: b.runs[:0]}
	o.filling = b
	o.pending.Add(1)
	f.batches.Add(1)
	if o.timer == nil {
		o.timer = time.AfterFunc(batchAge, func() { o.send() })
	} else {
		o.timer.Reset(batchAge)
	}
	return true
}

// add appends a write. Runs that carry on from the last fragment join it, so steady writes make one stride.
func (b *batch) add(extent int64, fragments []layout.Fragment, p []byte) {
	for _, fr := range fragments {
		b.lo, b.hi = min(b.lo, fr.Extent*extent+fr.Runs[0].Off), max(b.hi, fr.Extent*extent+fr.End())
		n := len(b.fragments)
		if n == 0 || b.fragments[n-1].Extent != fr.Extent || b.fragments[n-1].End() > fr.Runs[0].Off {
			b.fragments, n = append(b.fragments, layout.Fragment{Extent: fr.Extent, At: b.used + fr.At}), n+1
		}
		last, runs := &b.fragments[n-1], fr.Runs
		count := len(last.Runs)
		if count > 0 {
			if joined, ok := last.Runs[count-1].Join(runs[0]); ok {
				b.runs[len(b.runs)-1], runs = joined, runs[1:]
			}
		}
		b.runs = append(b.runs, runs...)
		last.Runs, last.Len = b.runs[len(b.runs)-count-len(runs):], last.Len+fr.Len
	}
	b.used += copy((*b.chunk)[b.used:], p)
}

// deliver returns when the owners have every write that has returned on this handle.
func (o *outbox) deliver() {
	if o.pending.Load() > 0 {
		o.send().wait()
	}
}

// send starts the batch that is filling on its way, and returns the handle's latest delivery.
func (o *outbox) send() delivery {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.sendLocked()
}

// sendLocked lets batches travel side by side while each lies past the ones before. Any other waits for
// them, since it may write the same bytes again.
func (o *outbox) sendLocked() delivery {
	b, h, previous := o.filling, o.handle, o.inFlight[0]
	if b == nil {
		return previous
	}
	o.inFlight[maxInFlight-1].wait()
	done, overlaps := make(delivery), b.lo < o.sentTo
	if overlaps {
		previous.wait()
		o.sentTo = 0
	}
	copy(o.inFlight[1:], o.inFlight[:])
	o.filling, o.inFlight[0], o.sentTo = nil, done, max(o.sentTo, b.hi)
	go func() { // Release waits for it
		f, t := h.file, h.newTransfer()
		if err := t.Write(proto.Batched, b.fragments, *b.chunk); err != nil {
			_ = f.Fail(err) // the next call returns it
		}
		t.Done()
		f.node.batches.Give(b.chunk)
		batches.Put(b)
		previous.wait()
		o.pending.Add(-1)
		f.batches.Add(-1)
		close(done)
	}()
	return done
}
