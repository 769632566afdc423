// Package home decides which blocks make one dump, and when a dump may be published or deleted. One node is
// the home of all the checkpoints of a rule. It moves no bytes, and reaches files and other nodes only
// through Storage and Job. docs/block-names.md gives the rules as users see them.
//
// A writer registers for a block, writes straight to the generation's hidden file, and signs off with what it
// has written (writers.go). Which generation that is depends on who the writer is (launches.go), and on
// what became of the rank's earlier tries (tries.go). The states are:
//
//	block       writing ──> complete ──> deleted
//	               └──────> failed ────────┘
//
//	generation  filling ──> sealed ──> published, and forgotten
//	               ├──> held ──┘       (complete, but not known to be one dump)
//	               └─────┴──> dropped  (lost or deleted, and forgotten)
//
// Locks are taken in this order: a rule's mu, which guards all its checkpoints, and then Home.mu. Storage and
// Job are called with a rule's lock held, so they must never wait for a home. Waiting for a generation to be
// published, and the stat that many lookups share, give the lock up. The calls that every rank makes come
// several to a message, so they call their argument waiting before they wait for publishing.
package home

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/history"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/process"
)

// Storage is the files of one rule.
type Storage interface {
	Stat(file string) (unix.Stat_t, error)
	// Create makes the hidden file of a new generation.
	Create(file string, mode uint32) (Hidden, error)
	// Describe says how to read blocks from a published file, or why the rule does not suit it.
	Describe(file string, st unix.Stat_t) (*Source, error)
	// Digits is the width to which the ranks that wrote a file padded their numbers.
	Digits(file string) int
	// SumBlock returns the checksum of some bytes of a rank's block, in a hidden file or a published one.
	SumBlock(file string, hidden bool, rank int64, part spans.Set) (description.Sums, error)
	// CopyBlock copies a rank's block from one hidden file to another.
	CopyBlock(from, to string, rank int64) error
	ReadHeader(file string) (Header, error)
	WriteHeader(file string, h Header) error
	// ShowHeader writes another dump's header, and keeps the file in flight until restored is called.
	ShowHeader(file string, header []byte) (restored func(), err error)
	// MarkUnfinished makes lexfs check reject a file that has only its header.
	MarkUnfinished(file string) error
	// Remove deletes a published file and its description.
	Remove(file string) error
}

// Hidden is the file of one generation. Exactly one of Publish, Keep and Discard ends it.
type Hidden interface {
	Name() string
	// Path is where a user finds it.
	Path() string
	// Publish gives the file its final name, durably. After an error it is kept, unless that is ErrMoved.
	Publish(Dump) error
	Keep()
	Discard() error
}

// ErrMoved marks an error that came after a hidden file had taken its final name.
var ErrMoved = errors.New("publishing the checkpoint did not finish; run lexfs check on it")

// A Dump is what publishing needs besides the bytes in the hidden file.
type Dump struct {
	Sums     description.Sums
	Unsummed bool // Sums is not that of the stored bytes, which must be read back
	Prefixes [][]byte
	Digits   int
	Header   []byte     // nil to carry over that of the file being replaced
	Replaced []RealFile // to be removed afterwards
}

// A Source is a published file that suits the rule.
type Source struct {
	Version uint64
	Prefix  func(rank int64) []byte
	Check   func(description.Sums) error // nil if the file has no description
}

// Job is the rest of the job.
type Job interface {
	// Running asks a node whether one of its processes has yet to exit.
	Running(node int, id process.ID) bool
	// Report fails the job.
	Report(file string, cause error)
	// ReportIncomplete also makes lexfs check reject the file.
	ReportIncomplete(file string, cause error)
	// Warn tells of something odd, though no data was lost.
	Warn(text string)
}

// Home is one node's work as a home. It is safe for concurrent use.
type Home struct {
	job      Job
	log      zerolog.Logger
	rules    []*rule
	finished atomic.Bool

	mu   sync.Mutex
	dead []int
}

// A rule has the checkpoints of one [[array]].
type rule struct {
	*Home
	array   *rules.Array
	storage Storage
	stats   coalesce.Group[string, unix.Stat_t]

	mu           sync.Mutex
	checkpoints  map[string]*checkpoint
	serial       uint64 // numbers generations and blocks in the order in which they begin
	history      *history.History
	warnedMisfit bool
	refused      string // the last checkpoint of which a name was refused
	restarts     map[string]*restart
}

// A checkpoint is the state of one final name. It lives only while it has something to remember.
type checkpoint struct {
	*rule
	file  string
	users int

	generations []*generation // unpublished, oldest first
	size        int64         // of a shared file, while it has generations
	changes     int           // how often the final name has changed hands
	// unlinked hides names from the published file. The value is whether that file's block was the one
	// meant, as opposed to a newer one.
	unlinked map[int64]bool
	removal  *unix.Stat_t // the published file, if it was deleted and waits for a newer one
	evidence evidence
	header   headerState
}

// New returns a home for the rules, each with the storage that the function gives it.
func New(arrays []*rules.Array, storage func(*rules.Array) Storage, job Job, log zerolog.Logger) *Home {
	h := &Home{job: job, log: log}
	for _, a := range arrays {
		h.rules = append(h.rules, &rule{Home: h, array: a, storage: storage(a), checkpoints: map[string]*checkpoint{},
			history: history.New(), restarts: map[string]*restart{}})
	}
	return h
}

// with runs do on the checkpoint of a target that another node has named, locked.
func with[Reply any](h *Home, t Target, do func(*checkpoint) (Reply, error)) (reply Reply, err error) {
	if t.Key.Rule < 0 || t.Key.Rule >= len(h.rules) || !backing.Confined(t.Key.File) ||
		t.Rank < AllRanks || t.Rank >= h.rules[t.Key.Rule].array.Ranks() {
		return reply, fmt.Errorf("a node named a block that the rules do not have: %w", unix.EINVAL)
	}
	r := h.rules[t.Key.Rule]
	r.mu.Lock()
	defer r.mu.Unlock()
	c := r.use(t.Key.File)
	defer c.done()
	return do(c)
}

// run is with for a request that has no reply.
func (h *Home) run(t Target, do func(*checkpoint) error) error {
	_, err := with(h, t, func(c *checkpoint) (struct{}, error) { return struct{}{}, do(c) })
	return err
}

// use returns a checkpoint, which lasts until done even if the lock is given up meanwhile.
func (r *rule) use(file string) *checkpoint {
	c := r.checkpoints[file]
	if c == nil {
		c = &checkpoint{rule: r, file: file, unlinked: map[int64]bool{}}
		r.checkpoints[file] = c
	}
	c.users++
	return c
}

func (c *checkpoint) done() {
	if c.users--; c.users == 0 && len(c.generations)+len(c.unlinked) == 0 && c.removal == nil && c.evidence.none() && c.header.none() {
		delete(c.checkpoints, c.file)
	}
}

// each visits the rule's checkpoints under a directory.
func (r *rule) each(dir string, visit func(*checkpoint)) {
	for _, file := range slices.Sorted(maps.Keys(r.checkpoints)) {
		if dir == "." || strings.HasPrefix(file, dir+"/") {
			c := r.use(file)
			visit(c)
			c.done()
		}
	}
}

// each visits all checkpoints under a directory, locked.
func (h *Home) each(dir string, visit func(*checkpoint)) {
	for _, r := range h.rules {
		r.mu.Lock()
		r.each(dir, visit)
		r.mu.Unlock()
	}
}

// AwaitFile returns when no publishing that is under way can change a final name.
func (h *Home) AwaitFile(t Target) error {
	return h.run(t, func(c *checkpoint) error {
		c.awaitSuccessor()
		c.awaitSealed()
		return nil
	})
}

// AwaitAll returns when all that is being published has been published or reported.
func (h *Home) AwaitAll() { h.each(".", (*checkpoint).awaitSealed) }

// Sync is AwaitAll, and fails if a checkpoint is unfinished although no rank has it open. That does not fail
// the job, since the missing ranks may yet come.
func (h *Home) Sync() error {
	var errs []error
	h.each(".", func(c *checkpoint) {
		c.awaitSealed()
		if slices.ContainsFunc(c.generations, func(g *generation) bool { return g.writers > 0 }) {
			return
		}
		if i := slices.IndexFunc(c.generations, func(g *generation) bool { return g.begun && !g.reported && g.state != sealed }); i >= 0 {
			errs = append(errs, fmt.Errorf("%q is not published, and no rank has it open: %w", c.file, c.whyUnpublished(c.generations[i])))
		}
	})
	return errors.Join(errs[:min(len(errs), maxListed)]...)
}

// maxListed bounds the checkpoints that one answer names.
const maxListed = 100

// Unfinished returns the checkpoints that wait for ranks.
func (h *Home) Unfinished() (all []Progress) {
	h.each(".", func(c *checkpoint) {
		for _, g := range c.generations {
			if g.state == filling && g.begun && len(all) < maxListed {
				all = append(all, Progress{c.file, g.faults(c.array), g.stuck(c.array)})
			}
		}
	})
	return all
}

// MoveDir is told that a directory is about to be renamed, which it cannot be while it holds a hidden file.
func (h *Home) MoveDir(dir string) (err error) {
	h.each(dir, func(c *checkpoint) {
		c.awaitSuccessor()
		if c.awaitPublished(); len(c.generations) > 0 {
			err = fmt.Errorf("checkpoint %q is unfinished; rename its directory after every rank has closed its block: %w", c.file, unix.EBUSY)
		} else {
			c.forget()
		}
	})
	return err
}

// NodeDied fails the blocks that a node was writing.
func (h *Home) NodeDied(node int) {
	h.mu.Lock()
	h.dead = append(h.dead, node)
	h.mu.Unlock()
	h.each(".", func(c *checkpoint) {
		for _, g := range c.generations {
			for rank, b := range g.blocks {
				for id := range b.writers {
					if id.node == node {
						g.signOff(b, id)
						c.fail(g, rank, fmt.Sprintf("node %d died while writing it", node))
					}
				}
			}
		}
	})
}

// isDead is for a call that was still on its way, or waiting, when its node died.
func (h *Home) isDead(node int) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Contains(h.dead, node)
}

var errFinished = errors.New("the job has ended")

// Finish ends the home's work, once no node writes any more. It reports each dump that is left unpublished.
func (h *Home) Finish() {
	h.finished.Store(true)
	h.each(".", func(c *checkpoint) {
		c.publishIfLevel()
		c.awaitPublished()
		c.dropUnsealed()
		c.abandonHeader()
	})
	h.each(".", (*checkpoint).warnIfKept)
	for _, r := range h.rules {
		r.mu.Lock()
		r.warnOfPartialReads()
		r.mu.Unlock()
	}
}

func (h *Home) warn(format string, args ...any) { h.job.Warn(fmt.Sprintf(format, args...)) }
