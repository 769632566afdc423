package shuffle

import (
	"sync/atomic"

	"github.com/dgraph-io/ristretto/v2"
)

// cache decides which of the clean extents that were read to their end stay in memory. One that is
// still being read is held by its file and is never left to the cache's admission.
type cache struct {
	kept *ristretto.Cache[uint64, cached]
	keys atomic.Uint64
}

// cached names one filling of an extent's buffer, so that a late eviction cannot take a newer one.
type cached struct {
	extent *extent
	key    uint64
}

func newCache(size, extent int64) (*cache, error) {
	kept, err := ristretto.NewCache(&ristretto.Config[uint64, cached]{
		NumCounters: 10 * min(size/extent+1, 1<<16), MaxCost: max(size, 1), BufferItems: 64, IgnoreInternalCost: true,
		TtlTickerDurationInSec: 1 << 20, // nothing expires, and an idle daemon should not wake
		OnExit:                 cached.evict,
	})
	return &cache{kept: kept}, err
}

// offer needs the extent's lock.
func (c *cache) offer(e *extent) {
	e.key = c.keys.Add(1)
	c.kept.Set(e.key, cached{e, e.key}, int64(len(e.buf.Data)))
}

// evict leaves an extent that is in use; memory takes it later, if it is needed.
func (c cached) evict() {
	if e := c.extent; e != nil && e.mu.TryLock() {
		if e.key == c.key && e.spent.Load() {
			e.free()
		}
		e.unlock()
	}
}

func (c *cache) close() { c.kept.Close() }
