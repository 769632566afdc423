package budget

import (
	"math/bits"
	"sync"

	"golang.org/x/sync/semaphore"
)

// Stock lends a bounded number of bytes, in chunks whose sizes are powers of two.
type Stock struct{ free *semaphore.Weighted }

// chunks holds those not in use, by size, until the garbage collector takes them.
var chunks [bits.UintSize]sync.Pool

// NewStock returns a stock of that many bytes.
func NewStock(bytes int64) *Stock { return &Stock{semaphore.NewWeighted(bytes)} }

// GetChunk returns at least n bytes that count against no stock, for use during one call.
func GetChunk(n int) *[]byte {
	class := bits.Len(uint(n - 1))
	if b, ok := chunks[class].Get().(*[]byte); ok {
		return b
	}
	return new(make([]byte, 1<<class))
}

// PutChunk takes them back.
func PutChunk(b *[]byte) { chunks[bits.Len(uint(len(*b)-1))].Put(b) }

// Take returns at least n bytes, or nil if too many are lent.
func (s *Stock) Take(n int) *[]byte {
	if !s.free.TryAcquire(1 << bits.Len(uint(n-1))) {
		return nil
	}
	return GetChunk(n)
}

// Give takes back what Take lent.
func (s *Stock) Give(b *[]byte) {
	s.free.Release(int64(len(*b)))
	PutChunk(b)
}
