package shuffle

import (
	"fmt"
	"sync"

	"github.com/dustin/go-humanize"

	"github.com/lexfs/lexfs/layout"
)

const (
	maxChunk      = 1 << 20 // the most bytes in one message
	scratchChunks = 2
	strideCost    = 96 // of one entry in a history, with the slack of a growing slice
)

// shares divides the budget, so that no stage of a write can starve another.
type shares struct {
	receive int64
	chunk   int // the size of a batch, a window or a piece of scratch
	chunks  int // batches, and as many windows
	strides int64
	extents int64
}

func divide(memory int64) shares {
	s := shares{receive: ReceiveShare(memory), chunk: int(min(max(memory/128, layout.MinExtent), maxChunk))}
	s.chunks = int(min(max(memory/32/int64(s.chunk), 2), 128))
	history := min(memory/32, 32<<20)
	s.strides = history / strideCost
	s.extents = max(memory-2*s.receive-int64((2*s.chunks+scratchChunks)*s.chunk)-history, memory/2)
	return s
}

// ReceiveShare returns how much of the budget may hold fragments that were received and not yet applied.
// The wire takes as much again for its replies and windows.
func ReceiveShare(memory int64) int64 { return min(memory/16, 128<<20) }

// CheckBudget refuses a memory budget and an extent size that cannot work together.
func CheckBudget(memory, extent int64) error {
	show := func(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }
	if extent < layout.MinExtent || extent > layout.MaxExtent {
		return fmt.Errorf("--extent is %s, and must be from %s to %s", show(extent), show(layout.MinExtent), show(layout.MaxExtent))
	}
	if memory < extent {
		return fmt.Errorf("--memory is %s, less than one extent of %s: raise --memory or lower --extent", show(memory), show(extent))
	}
	return nil
}

// stock lends a bounded number of equal chunks. Those not in use go back to the garbage collector.
type stock struct {
	lent chan struct{}
	pool sync.Pool
}

func newStock(count, size int) *stock {
	return &stock{lent: make(chan struct{}, count), pool: sync.Pool{New: func() any {
		b := make([]byte, size)
		return &b
	}}}
}

func (s *stock) take() *[]byte {
	s.lent <- struct{}{}
	return s.pool.Get().(*[]byte)
}

// tryTake returns nil if every chunk is lent.
func (s *stock) tryTake() *[]byte {
	select {
	case s.lent <- struct{}{}:
		return s.pool.Get().(*[]byte)
	default:
		return nil
	}
}

func (s *stock) give(b *[]byte) {
	s.pool.Put(b)
	<-s.lent
}
