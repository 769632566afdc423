package shuffle

import (
	"fmt"
	"math/bits"
	"sync"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/semaphore"

	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/owner"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// strideCost is the memory that one stride of a claim takes at its owner, if it is the claim's only one.
const strideCost = 128

// shares divides the budget, so that no stage of a write can starve another.
type shares struct {
	chunk   int   // the size of the largest batch, window or piece of scratch: a power of two
	batches int64 // and as much for windows
	strides int64
	extents int64
	// The notes on spilled bytes take at most a few hundred bytes for each segment.
	segments int
}

func divide(memory int64) shares {
	chunk := int64(1) << (bits.Len64(uint64(min(max(memory/128, layout.MinExtent), proto.MaxPayload))) - 1)
	batches, claims := min(max(memory/32, 2*chunk), 128<<20), min(memory/64, 32<<20)
	rest := memory - ReceiveShare(memory) - 2*batches - claims - owner.ScratchPieces*chunk
	return shares{chunk: int(chunk), batches: batches, strides: claims / strideCost, extents: max(rest, memory/2), segments: int(max(memory/8192, 16384))}
}

// ReceiveShare returns how much of the budget is the wire's, for its scratch buffers.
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

// stock lends a bounded number of bytes, in chunks whose sizes are powers of two.
type stock struct{ free *semaphore.Weighted }

// chunks holds those not in use, by size, until the garbage collector takes them.
var chunks [bits.UintSize]sync.Pool

func newStock(bytes int64) *stock { return &stock{semaphore.NewWeighted(bytes)} }

func getChunk(n int) *[]byte {
	class := bits.Len(uint(n - 1))
	if b, ok := chunks[class].Get().(*[]byte); ok {
		return b
	}
	return new(make([]byte, 1<<class))
}

func putChunk(b *[]byte) { chunks[bits.Len(uint(len(*b)-1))].Put(b) }

// take returns at least n bytes, or nil if too many are lent.
func (s *stock) take(n int) *[]byte {
	if !s.free.TryAcquire(1 << bits.Len(uint(n-1))) {
		return nil
	}
	return getChunk(n)
}

func (s *stock) give(b *[]byte) {
	s.free.Release(int64(len(*b)))
	putChunk(b)
}
