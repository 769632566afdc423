// Package checkpoint makes the block names of the rules behave as files, while their bytes go to and come
// from one global file. docs/block-names.md says what each operation means.
//
// This package is a node's side: open blocks, names, and the files that a home works on. Package home decides
// which blocks make one dump. The life of a block:
//
//  1. An open file registers with the home, which answers with the hidden file of a generation (writer.go).
//  2. Each write goes through the block's view straight to shuffle. The handle notes which bytes it has
//     written and adds them to its share of the checksum. The home is not involved (write.go).
//  3. When the writer closes its last descriptor, the handle signs off with both. It also hands them in
//     earlier if another handle wants to see them.
//  4. The sign-off that completes the last block has the home publish the generation (publish.go).
//
// Locks are taken in this order: a reader's mu, its Block's mu, and then Mount.mu. A home never calls a
// handle, and a handle calls other handles only with its own Block's lock free, so none can wait for another.
package checkpoint

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/process"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle"
)

// fanOut bounds the calls that one operation has in flight.
const fanOut = 32

// Processes says who is behind a call. Its methods are those of process.Table.
type Processes interface {
	Pid(thread uint32) int
	Describe(thread uint32) process.Caller
	Running(process.ID) bool
	Descriptors(id int, path string) int
	MvOperands(thread uint32) []string
}

// MountConfig is what a Mount works with. Every node of a job must have the same rules.
type MountConfig struct {
	Rules         *rules.Rules // may be nil
	Node          *shuffle.Node
	Wire          *wire.Endpoint
	Backing       *backing.Dir
	Processes     Processes // needed with rules
	Job           string
	RowsPlacement bool
	Background    bool // the close that completes a checkpoint does not wait for it to be published
	Log           zerolog.Logger
}

// Mount is one node's part in the job's checkpoints. Paths are relative to the mount.
type Mount struct {
	config   *MountConfig
	arrays   []*rules.Array
	home     *home.Home
	handles  atomic.Uint64
	warnings warnings

	mu      sync.Mutex
	writers map[home.Key][]*Block
	holders map[string][]*holders // by the path that they have open for writing
	lineage map[rankOfRule]pastWriter
	reals   map[string]uint64 // the inodes of the real files that lookups found under block names
	mvs     map[uint32]*mv    // by thread
	logged  complaint
}

// NewMount registers its handlers with the wire, so it must come before the peers are set.
func NewMount(c MountConfig) *Mount {
	m := &Mount{config: &c, writers: map[home.Key][]*Block{}, holders: map[string][]*holders{},
		lineage: map[rankOfRule]pastWriter{}, reals: map[string]uint64{}, mvs: map[uint32]*mv{}, warnings: warnings{log: c.Log}}
	if c.Rules != nil {
		m.arrays = c.Rules.Arrays
	}
	m.home = home.New(m.arrays, func(a *rules.Array) home.Storage { return &storage{MountConfig: m.config, array: a} }, job{m.config, &m.warnings}, c.Log)
	m.serve()
	return m
}

// Wait returns when all that the job is publishing in the background has been published or reported.
func (m *Mount) Wait() error {
	if !m.config.Background {
		return nil
	}
	return tellHomes(m, methodAwaitAll, wire.None{})
}

// Sync is Wait, and also fails if a checkpoint is unfinished although no rank has it open.
func (m *Mount) Sync() error { return tellHomes(m, methodSync, wire.None{}) }

// Finish ends this node's work as a home, once no node writes any more. Each checkpoint that is left
// incomplete is reported to shuffle as a failure.
func (m *Mount) Finish() { m.home.Finish() }

// Warnings returns what this node found odd, though no data was lost. It is complete after Finish.
func (m *Mount) Warnings() []string { return m.warnings.all() }

// Unfinished returns the checkpoints that have their home on this node and are waiting for ranks.
func (m *Mount) Unfinished() []home.Progress { return m.home.Unfinished() }

func inParallel(n int, do func(i int) error) error {
	var all errgroup.Group
	all.SetLimit(fanOut)
	for i := range n {
		all.Go(func() error { return do(i) })
	}
	return all.Wait()
}

// target returns the block that a name stands for, or all the blocks of a shared file.
func (m *Mount) target(n rules.Name) home.Target {
	t := home.Target{Key: home.Key{Rule: slices.Index(m.arrays, n.Array), File: n.File}, Rank: n.Rank}
	if n.Array.Shared() {
		t.Rank = home.AllRanks
	}
	return t
}

// look asks the home about a block, and adds what handles on any node have written and not yet told it.
// With handIn, those writes are then with their owners too.
func (m *Mount) look(r home.LookRequest, handIn bool) (home.LookReply, error) {
	reply, err := askHome(m, methodLook, r)
	if err != nil || len(reply.Writers) == 0 {
		return reply, err
	}
	end, err := m.collect(reply.Writers, collectRequest{r.Target, handIn})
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
		if b.target.Rank != home.AllRanks && b.target.Rank != r.Rank {
			continue
		}
		if r.HandIn {
			b.pause(r.Rank)
		}
		end = max(end, b.end.Load())
	}
	return end, nil
}

// A complaint is an error that was logged.
type complaint struct {
	text string
	at   time.Time
}

// explain logs the cause of an error, since the application gets only its errno. Ranks that meet the same
// error together get one line.
func (m *Mount) explain(path string, err error) error {
	if err == nil || errors.Is(err, unix.ENOENT) || err == unix.EEXIST { //nolint:errorlint // a bare errno says it all
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err.Error() != m.logged.text || time.Since(m.logged.at) > time.Minute {
		m.logged = complaint{err.Error(), time.Now()}
		m.config.Log.Error().Str("file", path).Msg(err.Error())
	}
	return err
}
