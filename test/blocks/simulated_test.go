package blocks

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/process"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// simulated is a stage that makes a life cheap. It has one node's real engine over a real directory, and plays
// the kernel and the processes. A crash comes between any two calls to the backing, and fails all later ones.
type simulated struct {
	t     *testing.T
	dir   *backing.Dir
	wire  *wire.Endpoint
	node  *shuffle.Node
	mount *checkpoint.Mount

	calls    atomic.Int64 // to the backing, until it fails; negative if it never does
	diskFull bool         // it then takes no more bytes, but the job goes on

	mu        sync.Mutex
	processes []*simulatedProcess // by id, which is also that of its one thread
}

type simulatedProcess struct {
	process.Caller
	running bool
	block   *checkpoint.Block
	file    *shuffle.Handle
	header  *checkpoint.Header
}

// simulatedIDs keeps the script's id from being 0, which stands for a process that cannot be seen.
const simulatedIDs = 1

func simulate(t *testing.T, l *life, dir string) *simulated {
	s := &simulated{t: t, processes: []*simulatedProcess{{Caller: process.Caller{Line: []process.ID{{Pid: simulatedIDs}}}, running: true}}}
	s.calls.Store(-1)
	r, err := rules.Parse([]byte(strings.Replace(l.rule.Text(), `"g/`, `"`, 1)), os.LookupEnv)
	must(t, err)
	s.dir, err = backing.OpenDir(dir, backing.Options{Fault: s.fault})
	must(t, err)
	s.wire, err = wire.Listen(wire.Config{Job: "job", Nodes: 1, Secret: []byte("a secret for the test's job"), Log: zerolog.Nop()})
	must(t, err)
	s.node, err = shuffle.New(shuffle.Config{Nodes: 1, Wire: s.wire, Backing: s.dir, Memory: 64 << 20, Extent: 4096, Background: l.Background, Log: zerolog.Nop()})
	must(t, err)
	s.mount = checkpoint.NewMount(checkpoint.MountConfig{Rules: r, Node: s.node, Wire: s.wire, Backing: s.dir, Processes: s, Job: "job",
		Background: l.Background, Log: zerolog.Nop()})
	return s
}

func (s *simulated) doom(r *rand.Rand) func() bool {
	s.diskFull = r.IntN(2) == 0
	s.calls.Store(1 + r.Int64N(300))
	return func() bool { return s.calls.Load() == 0 && !s.diskFull }
}

func (s *simulated) broken() bool { return s.calls.Load() == 0 }

func (s *simulated) fault(op backing.Op, _ string) error {
	for {
		switch n := s.calls.Load(); {
		case n == 0 && !s.diskFull:
			return syscall.EIO
		case n == 0 && op == backing.OpWrite:
			return syscall.ENOSPC
		case n <= 0 || s.calls.CompareAndSwap(n, n-1):
			return nil
		}
	}
}

func (s *simulated) end() bool {
	err := errors.Join(s.mount.Wait(), s.node.Stop())
	s.mount.Finish()
	failed := errors.Join(err, s.node.Finish()) != nil || len(s.node.Failures()) > 0
	_ = errors.Join(s.wire.Close(), s.node.Close(), s.dir.Close()) // the backing may be failing
	return failed
}

func (s *simulated) process(id int) *simulatedProcess {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.processes[id]
}

func (s *simulated) spawn(parent int, launch string, ranks int) int {
	p := &simulatedProcess{Caller: s.process(parent).Caller, running: true}
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.Line = append([]process.ID{{Pid: len(s.processes) + simulatedIDs}}, p.Line...); launch != "" {
		p.Launch = process.Launch{Name: launch, Ranks: int64(ranks)}
	}
	s.processes = append(s.processes, p)
	return len(s.processes) - 1
}

func (s *simulated) kill(id int) {
	p := s.process(id)
	_ = p.close(uint32(id+simulatedIDs), true) // nobody is left to see an error
	p.running = false
}

func (p *simulatedProcess) close(thread uint32, killed bool) (err error) {
	if p.block != nil {
		err = errors.Join(p.block.Close(thread, killed), p.block.Release())
	} else if p.file != nil {
		err = errors.Join(p.file.Close(), p.header.Close(thread, true), p.file.Release())
	}
	p.block, p.file = nil, nil
	return err
}

// do makes the calls that fusefs would.
func (s *simulated) do(id int, o Order) (err error) {
	p, thread := s.process(id), uint32(id+simulatedIDs)
	switch {
	case o.Op == "unlink":
		return errors.Join(s.mount.Await(o.Name), s.mount.Unlink(o.Name))
	case o.Op == "open" && s.mount.IsBlock(o.Name):
		if _, err := s.mount.Stat(o.Name); err == nil {
			o.Flags &^= os.O_CREATE
		}
		p.block, err = s.mount.Open(o.Name, o.Flags, 0o644, thread)
	case o.Op == "open":
		if p.header, err = s.mount.OpenHeader(o.Name, thread); err != nil {
			return err
		}
		if p.file, err = s.node.Open(o.Name, o.Flags, 0o644, shuffle.OpenOptions{}); err != nil {
			return errors.Join(err, p.header.Release(false))
		}
	case o.Op == "write" && p.block != nil:
		_, err = p.block.WriteAt(o.Data, o.Off)
	case o.Op == "write" && p.file != nil:
		return p.file.Write(layout.Identity, o.Off, o.Data)
	case o.Op == "fork":
		return p.block.Close(uint32(s.spawn(id, "", 0)+simulatedIDs), false)
	case o.Op == "close":
		return p.close(thread, false)
	}
	return err
}

func (s *simulated) Pid(thread uint32) int       { return int(thread) }
func (s *simulated) Descriptors(int, string) int { return 0 }
func (s *simulated) MvOperands(uint32) []string  { return nil }
func (s *simulated) Running(id process.ID) bool  { return s.process(id.Pid - simulatedIDs).running }

func (s *simulated) Describe(thread uint32) process.Caller {
	return s.process(int(thread) - simulatedIDs).Caller
}

func TestSimulatedLives(t *testing.T) {
	t.Parallel()
	for _, seed := range seeds(t, 100) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			// A life is mostly syncs, which cost nothing in memory.
			dir, err := os.MkdirTemp("/dev/shm", "lexfs-life")
			if err != nil {
				dir = t.TempDir()
			}
			defer os.RemoveAll(dir)
			l := newLife(t, seed)
			l.play(simulate(t, l, dir), dir)
		})
	}
}
