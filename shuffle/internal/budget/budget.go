// Package budget divides a node's memory among the stages of a write, so that none can starve another.
package budget

import (
	"fmt"
	"math/bits"

	"github.com/dustin/go-humanize"

	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/owner"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// strideCost is the memory that one stride of a claim takes at its owner, if it is the claim's only one.
const strideCost = 128

// Shares is the budget of each stage.
type Shares struct {
	Chunk   int   // the size of the largest batch, window or piece of scratch: a power of two
	Batches int64 // and as much for windows
	Strides int64
	Extents int64
	// The notes on spilled bytes take at most a few hundred bytes for each segment.
	Segments int
}

// Divide returns the shares of --memory.
func Divide(memory int64) Shares {
	chunk := int64(1) << (bits.Len64(uint64(min(max(memory/128, layout.MinExtent), proto.MaxPayload))) - 1)
	batches, claims := min(max(memory/32, 2*chunk), 128<<20), min(memory/64, 32<<20)
	rest := memory - Receive(memory) - 2*batches - claims - owner.ScratchPieces*chunk
	return Shares{Chunk: int(chunk), Batches: batches, Strides: claims / strideCost, Extents: max(rest, memory/2), Segments: int(max(memory/8192, 16384))}
}

// Receive returns how much of the budget is the wire's, for its scratch buffers.
func Receive(memory int64) int64 { return min(memory/16, 128<<20) }

// Check refuses a memory budget and an extent size that cannot work together.
func Check(memory, extent int64) error {
	show := func(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }
	if extent < layout.MinExtent || extent > layout.MaxExtent {
		return fmt.Errorf("--extent is %s, and must be from %s to %s", show(extent), show(layout.MinExtent), show(layout.MaxExtent))
	}
	if memory < extent {
		return fmt.Errorf("--memory is %s, less than one extent of %s: raise --memory or lower --extent", show(memory), show(extent))
	}
	return nil
}
