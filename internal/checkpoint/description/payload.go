package description

import (
	"context"
	"errors"
	"io"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

const (
	// Each reader takes a long stretch, which the filesystem can read ahead in, in pieces that stay in
	// the processor's cache.
	stretch = 32 << 20
	piece   = 512 << 10
)

// SumParts reads the payload of a file, with several readers at once, and returns its checksums.
func SumParts(r io.ReaderAt, d *Description) (Sums, error) {
	var (
		payload = d.Payload()
		next    atomic.Int64
		mu      sync.Mutex
		total   Sums
	)
	readers, ctx := errgroup.WithContext(context.Background())
	for range min(int64(min(2*runtime.GOMAXPROCS(0), 16)), (payload-1)/stretch+1) {
		readers.Go(func() error {
			sum, buf := d.NewSummer(), make([]byte, min(piece, payload))
			for ctx.Err() == nil {
				off := next.Add(stretch) - stretch
				if off >= payload {
					break
				}
				for end := min(off+stretch, payload); off < end; off += piece {
					p := buf[:min(piece, end-off)]
					if n, err := r.ReadAt(p, d.Offset+off); n < len(p) {
						if err == nil || errors.Is(err, io.EOF) {
							err = io.ErrUnexpectedEOF
						}
						return err
					}
					sum.Add(d.Offset+off, p)
				}
			}
			mu.Lock()
			defer mu.Unlock()
			total = total.Merge(sum.Sums())
			return nil
		})
	}
	err := readers.Wait()
	return total, err
}
