package convert

import (
	"context"
	"errors"
	"io"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
)

const (
	minWindow, maxWindow = 4 << 20, 32 << 20
	allWindows           = 128 << 20 // the bound on all workers' windows together
	maxWorkers           = 16
	// A window grows until it holds this much of each block that it touches.
	goodShare = 64 << 10
	// piece is the most of a block file to move at once. It stays in the processor's cache.
	piece = 512 << 10
)

// windows cuts an array's payload at multiples of size in the file, moved to the next swapped word.
type windows struct {
	array    *geometry.Array
	size     int64
	finished func(bytes int64)
}

// A window is the part of the global file that one worker has in hand.
type window struct {
	array *geometry.Array
	off   int64
	bytes []byte
	piece []byte // room for a piece of a block
}

func newWindows(a *geometry.Array, size int64, finished func(int64)) *windows {
	if size == 0 {
		for size = minWindow; size < min(maxWindow, a.Payload()); size *= 2 {
			if size/int64(len(a.Near(a.Offset, a.Offset+size))) >= goodShare {
				break
			}
		}
	}
	return &windows{a, size, finished}
}

// each has visit fill every window, and returns the checksum of what it left in them.
func (ws *windows) each(ctx context.Context, visit func(*window) error) (description.Checksum, error) {
	var (
		a     = ws.array
		start = a.Offset - a.Offset%ws.size + a.Offset%max(a.Swap, 1)
		count = (a.FileSize()-start-1)/ws.size + 1
		next  atomic.Int64
		mu    sync.Mutex
		total description.Checksum
	)
	workers, ctx := errgroup.WithContext(ctx)
	for range min(count, allWindows/ws.size, int64(min(2*runtime.GOMAXPROCS(0), maxWorkers))) {
		workers.Go(func() error {
			sum, room := description.NewAccumulator(a.Element), make([]byte, min(ws.size, a.Payload()))
			w := window{array: a, piece: make([]byte, min(piece, ws.size))}
			for i := next.Add(1) - 1; i < count; i = next.Add(1) - 1 {
				if ctx.Err() != nil {
					return context.Cause(ctx)
				}
				w.off = max(start+i*ws.size, a.Offset)
				w.bytes = room[:min(start+(i+1)*ws.size, a.FileSize())-w.off]
				if err := visit(&w); err != nil {
					return err
				}
				sum.Add(w.off-a.Offset, w.bytes)
				ws.finished(int64(len(w.bytes)))
			}
			mu.Lock()
			defer mu.Unlock()
			total = total.Merge(sum.Sum())
			return nil
		})
	}
	err := workers.Wait()
	return total, err
}

// A share is the range of one block that goes with a window.
type share struct {
	*geometry.Block
	rank, from, to int64
}

func (w *window) eachShare(visit func(share) error) error {
	end := w.off + int64(len(w.bytes))
	for _, rank := range w.array.Near(w.off, end) {
		block, err := w.array.Block(rank)
		if err != nil {
			return err
		}
		if from, to := block.Between(w.off, end); from < to {
			if err := visit(share{block, rank, from, to}); err != nil {
				return err
			}
		}
	}
	return nil
}

// readFull reads bytes that the file was seen to have.
func readFull(f *os.File, p []byte, off int64) error {
	_, err := f.ReadAt(p, off)
	if errors.Is(err, io.EOF) {
		return changed(f.Name())
	}
	return err
}

// inParallel hides the latency of calls that a network filesystem makes one round trip each.
func inParallel(ctx context.Context, n int, do func(i int) error) error {
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(maxWorkers)
	for i := range n {
		calls.Go(func() error {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			return do(i)
		})
	}
	return calls.Wait()
}
