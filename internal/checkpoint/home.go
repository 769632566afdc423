package checkpoint

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/wire"
)

// home holds the checkpoints whose final names hash to this node.
type home struct {
	*MountConfig
	arrays     []*rules.Array
	tickets    atomic.Uint64
	finished   atomic.Bool
	stats      coalesce.Group[string, unix.Stat_t]
	agreements []agreement // the latest for each rule

	mu          sync.Mutex
	checkpoints map[key]*checkpoint
	reads       map[key]*spans // the ranks that were read from each published file
	warnings    []string
}

// A checkpoint is the state of one final name. It lives only while it has something to remember.
type checkpoint struct {
	*home
	key   key
	array *rules.Array
	users int // guarded by home.mu

	mu          sync.Mutex
	changes     int           // how often the final name has changed hands
	generations []*generation // unpublished, oldest first
	// unlinked hides names from the published file. The value is whether that file's block was the one
	// meant, as opposed to a newer one.
	unlinked map[int64]bool
	size     int64 // of a shared file, while it has generations
	doubt    error // why its generations can no longer be told apart
}

func newHome(c *MountConfig, arrays []*rules.Array) *home {
	h := &home{MountConfig: c, arrays: arrays, agreements: make([]agreement, len(arrays)),
		checkpoints: map[key]*checkpoint{}, reads: map[key]*spans{}}
	serve(h, methodJoin, (*checkpoint).join)
	serve(h, methodHandIn, (*checkpoint).handIn)
	serve(h, methodResize, (*checkpoint).resize)
	serve(h, methodLook, (*checkpoint).look)
	serve(h, methodUnlink, (*checkpoint).unlink)
	serve(h, methodList, (*checkpoint).list)
	serve(h, methodSettle, func(c *checkpoint, _ int, _ target) (nothing, error) {
		c.settle()
		return nothing{}, nil
	})
	serve(h, methodForget, func(c *checkpoint, _ int, _ target) (nothing, error) {
		c.forget()
		return nothing{}, nil
	})
	methodSettleTree.Serve(c.Wire, h.settleTree)
	c.Wire.OnDead(h.bury)
	return h
}

// serve registers a handler that runs with its checkpoint locked.
func serve[Request interface{ about() target }, Reply any](h *home, m wire.Method[Request, Reply], handle func(*checkpoint, int, Request) (Reply, error)) {
	m.Serve(h.Wire, func(from int, r Request) (reply Reply, err error) {
		t := r.about()
		if t.Key.Array < 0 || t.Key.Array >= len(h.arrays) || !backing.Confined(t.Key.File) ||
			t.Rank < allRanks || t.Rank >= h.arrays[t.Key.Array].Ranks() {
			return reply, fmt.Errorf("node %d named a block that the rules do not have: %w", from, unix.EINVAL)
		}
		c := h.lock(t.Key)
		defer c.unlock()
		return handle(c, from, r)
	})
}

func (h *home) lock(k key) *checkpoint {
	h.mu.Lock()
	c := h.checkpoints[k]
	if c == nil {
		c = &checkpoint{home: h, key: k, array: h.arrays[k.Array], unlinked: map[int64]bool{}}
		h.checkpoints[k] = c
	}
	c.users++
	h.mu.Unlock()
	c.mu.Lock()
	return c
}

func (c *checkpoint) unlock() {
	defer c.mu.Unlock()
	c.home.mu.Lock()
	defer c.home.mu.Unlock()
	if c.users--; c.users == 0 && len(c.generations)+len(c.unlinked) == 0 && c.doubt == nil {
		delete(c.checkpoints, c.key)
	}
}

// each visits the checkpoints under a directory, locked.
func (h *home) each(dir string, visit func(*checkpoint)) {
	h.mu.Lock()
	keys := slices.Collect(maps.Keys(h.checkpoints))
	h.mu.Unlock()
	for _, k := range keys {
		if dir == "." || strings.HasPrefix(k.File, dir+"/") {
			c := h.lock(k)
			visit(c)
			c.unlock()
		}
	}
}

// await waits for a sealed generation to be published, with the checkpoint unlocked.
func (c *checkpoint) await(g *generation) error {
	c.mu.Unlock()
	defer c.mu.Lock()
	<-g.published
	return g.err
}

// settle returns when nothing is being published.
func (c *checkpoint) settle() {
	for {
		i := slices.IndexFunc(c.generations, (*generation).sealed)
		if i < 0 {
			return
		}
		_ = c.await(c.generations[i]) // publish has reported it
	}
}

// settleTree waits for publishing. A directory other than the top is about to move, which it cannot with
// a hidden file still being written in it.
func (h *home) settleTree(_ int, dir string) (_ nothing, err error) {
	h.each(dir, func(c *checkpoint) {
		c.settle()
		switch {
		case dir == ".":
		case len(c.generations) > 0:
			err = fmt.Errorf("checkpoint %s is unfinished; rename its directory after every rank has closed its block: %w", c.key.File, unix.EBUSY)
		default:
			c.forget()
		}
	})
	return nothing{}, err
}

// bury fails the blocks that a dead node was writing.
func (h *home) bury(node int) {
	h.each(".", func(c *checkpoint) {
		for _, g := range c.generations {
			for rank, b := range g.blocks {
				for id := range b.writers {
					if id.node == node {
						delete(b.writers, id)
						c.fail(g, rank, fmt.Sprintf("node %d died while writing it", node))
					}
				}
			}
		}
	})
}

func (h *home) finish() {
	h.finished.Store(true)
	h.each(".", func(c *checkpoint) {
		c.settle()
		for len(c.generations) > 0 {
			g := c.generations[0]
			c.retire(g, g.begun)
		}
		if n := c.deletions(); n > 0 {
			h.warn("%s was kept, because only %d of its %d blocks were deleted", c.key.File, n, c.array.Ranks())
		}
	})
	h.mu.Lock()
	reads := h.reads
	h.reads = map[key]*spans{}
	h.mu.Unlock()
	for k, read := range reads {
		if a := h.arrays[k.Array]; read.count() < a.Ranks() {
			h.warn("only some blocks of %s were read, %d of %d, and not %s: check that the rule's grid %v is the job's",
				k.File, read.count(), a.Ranks(), read.gaps(0, a.Ranks()).ranks(a.FirstRank), a.Grid)
		}
	}
}

func (h *home) warn(format string, args ...any) {
	const most = 100
	text := fmt.Sprintf(format, args...)
	h.Log.Warn().Msg(text)
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.warnings) < most {
		h.warnings = append(h.warnings, text)
	}
}

var errFinished = errors.New("the job has ended")
