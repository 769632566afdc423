package convert

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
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

// windows cuts each stored part at multiples of size in the file, moved to the next swapped word.
type windows struct {
	array    *rules.Array
	size     int64
	finished func(bytes int64)
}

// A window is the range of the global file that one worker has in hand.
type window struct {
	array *rules.Array
	part  *geometry.Part
	off   int64
	bytes []byte
	piece []byte // room for a piece of a block
}

func newWindows(a *rules.Array, size int64, finished func(int64)) *windows {
	if size == 0 {
		p := slices.MaxFunc(a.Stored, func(p, q *geometry.Part) int { return cmp.Compare(p.Payload, q.Payload) })
		for size = minWindow; size < min(maxWindow, p.Payload); size *= 2 {
			if size/int64(len(p.Near(p.Offset, p.Offset+size))) >= goodShare {
				break
			}
		}
	}
	return &windows{a, size, finished}
}

// each has visit fill every window, and returns the checksums of what it left in them.
func (ws *windows) each(ctx context.Context, visit func(*window) error) (description.Sums, error) {
	type place struct {
		part     *geometry.Part
		off, end int64
	}
	var (
		a      = ws.array
		places = make(chan place)
		mu     sync.Mutex
		total  description.Sums
	)
	workers, ctx := errgroup.WithContext(ctx)
	workers.Go(func() error {
		defer close(places)
		for _, p := range a.Stored {
			for off, end := p.Offset, p.Offset+p.Payload; off < end; {
				next := min(off-off%ws.size+p.Offset%max(p.Swap, 1)+ws.size, end)
				select {
				case places <- place{p, off, next}:
				case <-ctx.Done():
				}
				if off = next; ctx.Err() != nil {
					return context.Cause(ctx)
				}
			}
		}
		return nil
	})
	for range min(a.Payload()/ws.size+1, allWindows/ws.size, int64(min(2*runtime.GOMAXPROCS(0), maxWorkers))) {
		workers.Go(func() error {
			sum, room := a.Outline().NewSummer(), make([]byte, min(ws.size, a.Payload()))
			w := window{array: a, piece: make([]byte, min(piece, ws.size))}
			for at := range places {
				w.part, w.off, w.bytes = at.part, at.off, room[:at.end-at.off]
				if err := visit(&w); err != nil {
					return err
				}
				sum.Add(w.off, w.bytes)
				ws.finished(int64(len(w.bytes)))
			}
			mu.Lock()
			defer mu.Unlock()
			total = total.Merge(sum.Sums())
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
	for _, rank := range w.part.Near(w.off, end) {
		block, err := w.array.Block(rank)
		if err != nil {
			return err
		}
		from, to, err := block.Between(w.part, w.off, end)
		if err == nil && from < to {
			err = visit(share{block, rank, from, to})
		}
		if err != nil {
			return err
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
