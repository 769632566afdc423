package main

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/internal/process"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/internal/wire/wiretest"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// engines is a job whose nodes all live in this process: the real engine and the real wire, with no FUSE
// and no sockets. It counts the calls between them.
type engines struct {
	shape lattice.Shape
	dir   *backing.Dir
	nodes []*engine

	// starting holds back all calls until every rank of a step has begun it. Ranks on real nodes begin
	// within a round trip of each other, and goroutines on a busy machine do not.
	starting sync.RWMutex

	mu    sync.Mutex
	calls []callCounts // by node: those that it made and those that it answered
}

type engine struct {
	*shuffle.Node
	wire    *wire.Endpoint
	blocks  *checkpoint.Mount
	lookups coalesce.Group[string, unix.Stat_t] // as in fusefs
}

// callCounts counts calls by method. Each is one message from either end.
type callCounts map[string]int

func (t callCounts) total() (n int) {
	for _, calls := range t {
		n += calls
	}
	return n
}

// startEngines starts a job in dir for ranks that are dealt to its nodes in order.
func startEngines(dir string, o backing.Options, nodes int, extent int64, shape lattice.Shape) (j *engines, err error) {
	const memory = 64 << 20
	arrays, err := rules.Parse([]byte(shape.Rules()), os.LookupEnv)
	if err != nil {
		return nil, err
	}
	j = &engines{shape: shape}
	if j.dir, err = backing.OpenDir(dir, o); err != nil {
		return nil, err
	}
	network := new(wiretest.Memory)
	for i := range nodes {
		n := new(engine)
		n.wire, err = wire.Listen(wire.Config{Job: "scale", Node: i, Nodes: nodes, Secret: []byte("in one process"), Listen: "memory", Network: network,
			PeerTimeout: time.Hour, Receive: shuffle.ReceiveShare(memory), Trace: func(to int, method string) { j.count(i, to, method) }})
		if err == nil {
			n.Node, err = shuffle.New(shuffle.Config{Node: i, Nodes: nodes, Wire: n.wire, Backing: j.dir, Memory: memory, Extent: extent})
		}
		if err != nil {
			return nil, errors.Join(err, j.close())
		}
		n.blocks = checkpoint.NewMount(checkpoint.MountConfig{Rules: arrays, Node: n.Node, Wire: n.wire, Backing: j.dir, Job: "scale", Processes: oneLaunch{}})
		j.nodes, j.calls = append(j.nodes, n), append(j.calls, callCounts{})
	}
	for i, n := range j.nodes {
		j.nodes[0].wire.SetPeer(i, n.wire.Addr())
	}
	for i, n := range j.nodes {
		n.wire.Join(j.nodes[0].wire.AddrsFor(i))
	}
	return j, nil
}

// oneLaunch takes each thread for a process of its own. All have the same parent.
type oneLaunch struct{}

func (oneLaunch) Pid(thread uint32) int       { return int(thread) }
func (oneLaunch) Running(process.ID) bool     { return true }
func (oneLaunch) Descriptors(int, string) int { return 0 }
func (oneLaunch) MvOperands(uint32) []string  { return nil }
func (oneLaunch) Describe(thread uint32) process.Caller {
	return process.Caller{Line: []process.ID{{Host: 1, Pid: int(thread), Start: 2}, {Host: 1, Pid: 1, Start: 1}}}
}

func (j *engines) count(from, to int, method string) {
	if strings.HasPrefix(method, "wire.") { // heartbeats, and a question that is asked once for each 128 nodes
		return
	}
	j.starting.RLock()
	defer j.starting.RUnlock()
	j.mu.Lock()
	defer j.mu.Unlock()
	j.calls[from][method]++
	j.calls[to][method]++
}

// spent returns each node's calls since it was last asked.
func (j *engines) spent() []callCounts {
	j.mu.Lock()
	defer j.mu.Unlock()
	spent := slices.Clone(j.calls)
	for i := range j.calls {
		j.calls[i] = callCounts{}
	}
	return spent
}

func busiest(calls []callCounts) callCounts {
	return slices.MaxFunc(calls, func(a, b callCounts) int { return a.total() - b.total() })
}

// finish has the nodes leave the job, as daemons do.
func (j *engines) finish() error {
	all := func(round func(*engine) error) error { return parallel.Each(j.nodes, len(j.nodes), round) }
	return errors.Join(all((*engine).Stop), all(func(n *engine) error { n.blocks.Finish(); return nil }), all((*engine).Finish))
}

func (j *engines) close() error {
	for _, n := range j.nodes {
		n.wire.Leaving()
	}
	_ = parallel.Each(j.nodes, len(j.nodes), func(n *engine) error { return n.wire.Close() }) // it never fails
	return errors.Join(parallel.Each(j.nodes, parallel.Files, func(n *engine) error { return n.Close() }), j.dir.Close())
}

// A rank makes the calls that fusefs makes for a process.
type rank struct {
	*engine
	index  int
	shape  lattice.Shape
	block  *checkpoint.Block // under the rule
	shared *shuffle.Handle   // otherwise
}

// A step is one thing that a rank does.
type step func(*rank) error

func (j *engines) ranks() (all []*rank) {
	for i := range j.shape.Ranks() {
		all = append(all, &rank{engine: j.nodes[i*len(j.nodes)/j.shape.Ranks()], index: i, shape: j.shape})
	}
	return all
}

// together has all ranks take each step at once.
func (j *engines) together(ranks []*rank, steps ...step) error {
	for _, do := range steps {
		var begun sync.WaitGroup
		begun.Add(len(ranks))
		j.starting.Lock()
		go func() { begun.Wait(); j.starting.Unlock() }()
		if err := parallel.Each(ranks, len(ranks), func(r *rank) error { begun.Done(); return do(r) }); err != nil {
			return err
		}
	}
	return nil
}

// inTurn has each rank take all the steps before the next rank begins.
func (*engines) inTurn(ranks []*rank, steps ...step) error {
	for _, r := range ranks {
		for _, do := range steps {
			if err := do(r); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *rank) thread() uint32 { return uint32(r.index + 2) }

func unlessAbsent(_ unix.Stat_t, err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

func (r *rank) openBlock(flags int) (err error) {
	name := lattice.BlockName(r.index)
	if err = unlessAbsent(r.blocks.Stat(name)); err == nil {
		r.block, err = r.blocks.Open(name, flags, 0o644, r.thread())
	}
	return err
}

func (r *rank) openFile(name string, flags int) (err error) {
	if err = unlessAbsent(r.lookups.Do(name, func() (unix.Stat_t, error) { return r.Stat(name) })); err == nil {
		r.shared, err = r.Open(name, flags, 0o644, shuffle.OpenOptions{})
	}
	return err
}

func (r *rank) createBlock() error  { return r.openBlock(unix.O_WRONLY | unix.O_CREAT | unix.O_TRUNC) }
func (r *rank) createShared() error { return r.openFile(lattice.FileName, unix.O_WRONLY|unix.O_CREAT) }

func (r *rank) data() (p []byte) {
	for off, n := range r.shape.Runs(r.index) {
		p = append(p, make([]byte, n)...)
		lattice.Fill(p[len(p)-int(n):], off)
	}
	return p
}

func (r *rank) write() error {
	p := r.data()
	if r.block != nil {
		_, err := r.block.WriteAt(p, 0)
		return err
	}
	for off, n := range r.shape.Runs(r.index) {
		if err := r.shared.Write(layout.Identity, off, p[:n]); err != nil {
			return err
		}
		p = p[n:]
	}
	return nil
}

func (r *rank) sync() error {
	if r.block != nil {
		return r.block.Sync()
	}
	return r.shared.Sync()
}

func (r *rank) close() error {
	if r.block != nil {
		return errors.Join(r.block.Close(r.thread(), false), r.block.Release())
	}
	return errors.Join(r.shared.Close(), r.shared.Release())
}

// verify checks the backing file itself.
func (j *engines) verify() error {
	f, err := os.Open(filepath.Join(j.dir.Path(), lattice.FileName))
	if err != nil {
		return err
	}
	return errors.Join(lattice.CheckFile(f, 0, j.shape.Bytes()), f.Close())
}
