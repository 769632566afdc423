package shuffle

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"go.uber.org/goleak"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
)

func TestMain(m *testing.M) {
	longestPause = 5 * time.Millisecond // the seeded tests sync often, beside handles that never write again
	processors = 2                      // so a file with one handle overlaps its transfers, and one with two does not
	goleak.VerifyTestMain(m)
}

// setup describes a job whose nodes all live in the test's process.
type setup struct {
	nodes             int
	memory, extent    int64
	background, spill bool
	dirs              []string // one view of the backing directory for each node
	peerTimeout       time.Duration
	backingFault      func(node int, op backing.Op, path string) error
	network           wire.Network
	trace             func(from, to int, method string) // sees each call to another node, and may hold it back
}

type job struct {
	t       testing.TB
	nodes   []*Node
	dirs    []string
	journal *journal
	dead    map[int]bool
	closing sync.Once
}

func start(t testing.TB, s setup) *job {
	t.Helper()
	j := &job{t: t, dirs: s.dirs, journal: &journal{inFlight: map[uint64]string{}}, dead: map[int]bool{}}
	if j.dirs == nil {
		j.dirs = []string{t.TempDir()}
	}
	if s.peerTimeout == 0 {
		s.peerTimeout = time.Minute
	}
	for i := range s.nodes {
		config := wire.Config{
			Job: "test", Node: i, Nodes: s.nodes, Secret: []byte("a secret for the tests"), Listen: "127.0.0.1:0",
			PeerTimeout: s.peerTimeout, Receive: ReceiveShare(s.memory), Log: zerolog.Nop(), Network: s.network,
		}
		if s.trace != nil {
			config.Trace = func(to int, method string) { s.trace(i, to, method) }
		}
		spill := ""
		if s.spill {
			spill = t.TempDir()
		}
		var options backing.Options
		if s.backingFault != nil {
			options.Fault = func(op backing.Op, path string) error { return s.backingFault(i, op, path) }
		}
		j.nodes = append(j.nodes, must(New(Config{
			Node: i, Nodes: s.nodes, Wire: must(wire.Listen(config)), Backing: must(backing.OpenDir(j.dirs[i%len(j.dirs)], options)),
			Journal: j.journal, Memory: s.memory, Extent: s.extent, Background: s.background, Spill: spill, Log: zerolog.Nop(),
		})))
	}
	for _, n := range j.nodes {
		for i, peer := range j.nodes {
			n.cfg.Wire.SetPeer(i, peer.cfg.Wire.Addr())
		}
	}
	t.Cleanup(j.close)
	return j
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (j *job) check(err error) {
	if err != nil {
		j.t.Helper()
		j.t.Fatal(err)
	}
}

func (j *job) open(node int, path string, flags int) *Handle {
	j.t.Helper()
	h, err := j.nodes[node].Open(path, flags, 0o644, OpenOptions{})
	j.check(err)
	return h
}

// openAll opens or creates a file on every node.
func (j *job) openAll(path string) (handles []*Handle) {
	j.t.Helper()
	for node := range j.nodes {
		handles = append(handles, j.open(node, path, os.O_RDWR|os.O_CREATE))
	}
	return handles
}

// share has a second node open a file, so that its extents are spread over all nodes.
func (j *job) share(h *Handle) *Handle {
	j.t.Helper()
	j.release(j.open((h.file.node.cfg.Node+1)%len(j.nodes), h.file.Info().Path, os.O_RDONLY))
	return h
}

func (j *job) release(handles ...*Handle) {
	j.t.Helper()
	for _, h := range handles {
		j.check(h.Release())
	}
}

func (j *job) write(h *Handle, off int64, p []byte) {
	j.t.Helper()
	j.check(h.Write(layout.Identity, off, p))
}

// expect reads the whole file through a handle.
func (j *job) expect(h *Handle, want []byte) {
	j.t.Helper()
	got := make([]byte, len(want)+1)
	n, err := h.Read(layout.Identity, 0, got)
	j.check(err)
	j.check(differ(got[:n], want))
}

// expectStored reads the backing file itself.
func (j *job) expectStored(path string, want []byte) {
	j.t.Helper()
	got, err := os.ReadFile(filepath.Join(j.dirs[0], path))
	j.check(err)
	j.check(differ(got, want))
}

func (j *job) kill(node int) {
	j.dead[node] = true
	_ = j.nodes[node].cfg.Wire.Close()
	_ = j.nodes[node].Close()
}

// finish has the live nodes leave the job.
func (j *job) finish() error {
	var errs []error
	for _, round := range []func(*Node) error{(*Node).Stop, (*Node).Finish} {
		for i, n := range j.nodes {
			if !j.dead[i] {
				errs = append(errs, round(n))
			}
		}
	}
	return errors.Join(errs...)
}

func (j *job) close() {
	j.closing.Do(func() {
		for _, n := range j.nodes {
			_ = n.cfg.Wire.Close()
		}
		for i, n := range j.nodes {
			_, _ = n.Close(), n.cfg.Backing.Close()
			if used := n.owner.MemoryUsed(); !j.dead[i] && !j.t.Failed() && used != 0 {
				j.t.Errorf("node %d leaked %d bytes of extents", i, used)
			}
		}
	})
}

func (j *job) total() (c counters.Counters) {
	for _, n := range j.nodes {
		c.Add(n.Stats().Total)
	}
	return c
}

func (j *job) eventually(what string, ok func() bool) {
	j.t.Helper()
	for deadline := time.Now().Add(time.Minute); !ok(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			j.t.Fatalf("never happened: %s", what)
		}
	}
}

// together runs do for each of n ranks at once.
func (j *job) together(n int, do func(rank int) error) {
	j.t.Helper()
	ranks := make([]int, n)
	for i := range ranks {
		ranks[i] = i
	}
	j.check(parallel.Each(ranks, n, do))
}

func differ(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("got %d bytes and want %d, differing from %d: % x, not % x",
		len(got), len(want), at, got[at:min(at+8, len(got))], want[at:min(at+8, len(want))])
}

func noise(seed uint64, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(b)
	return b
}

// journal is a Journal in memory, shared by all nodes.
type journal struct {
	mu                  sync.Mutex
	inFlight            map[uint64]string
	failed, interrupted []string
}

func (j *journal) do(change func()) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	change()
	return nil
}

func (j *journal) Begin(id uint64, path string, _ uint64) error {
	return j.do(func() { j.inFlight[id] = path })
}
func (j *journal) End(id uint64) error { return j.do(func() { delete(j.inFlight, id) }) }
func (j *journal) Fail(_ uint64, path string, _ uint64, _ string) error {
	return j.do(func() { j.failed = append(j.failed, path) })
}
func (j *journal) Interrupt(_ uint64, path string, _ uint64, _ bool) error {
	return j.do(func() { j.interrupted = append(j.interrupted, path) })
}
func (j *journal) Damaged(uint64) bool  { return false }
func (j *journal) Emptied(uint64) error { return nil }

func (j *journal) has(path string) (found bool) {
	_ = j.do(func() {
		for _, p := range j.inFlight {
			found = found || p == path
		}
	})
	return found
}
