// Package checkpoint makes the block names of the rules behave as files, while their bytes go to and come
// from one global file. docs/block-names.md says what each operation means.
//
// A checkpoint's home, picked by a hash of its final name, keeps its generations. The life of a block:
//
//  1. A handle's first write joins a generation at the home, which answers with the hidden file.
//  2. Each write goes through the block's view straight to shuffle. The handle notes which bytes it has
//     written and adds them to its share of the checksum. The home is not involved.
//  3. At close, or when another handle wants to see them, the handle hands both in.
//  4. The hand-in that completes the last block seals the generation, and the home publishes it.
//
// A home never calls a handle, and a handle calls other handles only with its own lock free, so neither
// can wait for the other.
package checkpoint

import (
	"errors"
	"hash/fnv"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle"
)

// fanOut bounds the calls that one operation has in flight.
const fanOut = 32

// MountConfig is what a Mount works with. Every node of a job must have the same rules.
type MountConfig struct {
	Rules         *rules.Rules // may be nil
	Node          *shuffle.Node
	Wire          *wire.Endpoint
	Backing       *backing.Dir
	Job           string
	RowsPlacement bool
	Background    bool // the close that completes a checkpoint does not wait for it to be published
	Log           zerolog.Logger
}

// Mount is one node's part in the job's checkpoints. Paths are relative to the mount.
type Mount struct {
	config  *MountConfig
	arrays  []*rules.Array
	home    *home
	handles atomic.Uint64

	mu      sync.Mutex
	writers map[key][]*Block
}

// NewMount registers its handlers with the wire, so it must come before the peers are set.
func NewMount(c MountConfig) *Mount {
	m := &Mount{config: &c, writers: map[key][]*Block{}}
	if c.Rules != nil {
		m.arrays = c.Rules.Arrays
	}
	m.home = newHome(m.config, m.arrays)
	methodCollect.Serve(c.Wire, m.serveCollect)
	return m
}

// Wait returns when all that the job is publishing in the background has been published or reported.
func (m *Mount) Wait() error {
	if !m.config.Background {
		return nil
	}
	return m.settleTree(".")
}

// Finish ends this node's work as a home, once no node writes any more. Each checkpoint that is left
// incomplete is reported to shuffle as a failure.
func (m *Mount) Finish() { m.home.finish() }

// Warnings returns what this node found odd, though no data was lost. It is complete after Finish.
func (m *Mount) Warnings() []string {
	m.home.mu.Lock()
	defer m.home.mu.Unlock()
	return slices.Clone(m.home.warnings)
}

func (m *Mount) settleTree(dir string) error {
	if len(m.arrays) == 0 {
		return nil
	}
	return inParallel(m.config.Wire.Nodes(), func(node int) error {
		_, err := methodSettleTree.Call(m.config.Wire, node, dir)
		return err
	})
}

func inParallel(n int, do func(i int) error) error {
	var all errgroup.Group
	all.SetLimit(fanOut)
	for i := range n {
		all.Go(func() error { return do(i) })
	}
	return all.Wait()
}

// target returns the block that a name stands for, or all the blocks of a shared file.
func (m *Mount) target(n rules.Name) target {
	t := target{key{slices.Index(m.arrays, n.Array), n.File}, n.Rank}
	if n.Array.Shared() {
		t.Rank = allRanks
	}
	return t
}

func hash(name string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(name))
	return h.Sum64()
}

// askHome sends a request to the home of the checkpoint that it is about.
func askHome[Reply any, Request interface{ about() target }](m *Mount, method wire.Method[Request, Reply], r Request) (Reply, error) {
	return method.Call(m.config.Wire, m.config.Wire.Home(r.about().Key.File, 0), r)
}

// look asks the home about a block, and adds what handles on any node have written and not yet told it.
// With handIn, those writes are then with their owners too.
func (m *Mount) look(r lookRequest, handIn bool) (lookReply, error) {
	reply, err := askHome(m, methodLook, r)
	if err != nil || len(reply.Writers) == 0 {
		return reply, err
	}
	end, err := m.collect(reply.Writers, collectRequest{r.target, handIn})
	if err != nil {
		return reply, err
	}
	// Asking again also catches a writer that handed in between the first two calls.
	reply, err = askHome(m, methodLook, r)
	reply.Size = max(reply.Size, end)
	return reply, err
}

func (m *Mount) collect(nodes []int, r collectRequest) (end int64, err error) {
	nodes = slices.Compact(slices.Sorted(slices.Values(nodes)))
	ends := make([]int64, len(nodes))
	err = inParallel(len(nodes), func(i int) (err error) {
		ends[i], err = methodCollect.Call(m.config.Wire, nodes[i], r)
		return err
	})
	return slices.Max(ends), err
}

func (m *Mount) serveCollect(_ int, r collectRequest) (end int64, err error) {
	m.mu.Lock()
	writers := slices.Clone(m.writers[r.Key])
	m.mu.Unlock()
	for _, b := range writers {
		if b.target.Rank != allRanks && b.target.Rank != r.Rank {
			continue
		}
		if r.HandIn {
			b.pause(r.Rank)
		}
		end = max(end, b.end.Load())
	}
	return end, nil
}

func (c *MountConfig) openHidden(a *rules.Array, file, hidden string, flags int, mode uint32) (*shuffle.Handle, error) {
	o := shuffle.OpenOptions{Name: file, Blocks: true}
	if c.RowsPlacement {
		o.Rows = a.Rows()
	}
	return c.Node.Open(hidden, flags|unix.O_RDWR, mode, o)
}

// blockFileSize is the size of the file that holds a rank's block.
func blockFileSize(a *rules.Array, rank int64) int64 {
	if a.Shared() {
		return a.Start(a.Ranks())
	}
	return a.BlockSize(rank)
}

// explain logs the cause of an error, since the application gets only its errno.
func (m *Mount) explain(path string, err error) error {
	if err != nil && !errors.Is(err, unix.ENOENT) && err != unix.EEXIST { //nolint:errorlint // a bare errno says it all
		m.config.Log.Error().Str("file", path).Msg(err.Error())
	}
	return err
}
