// Package ranks runs the benchmark's ranks. They are processes, in Go or in C with MPI, that wait on a
// socket for the next step. So one clock times every way alike, from the first rank's order to the last
// rank's answer, and a rank that has finished uses no processor.
//
// Messages end in a zero byte. A rank begins with "TOKEN RANK HOST". It is then sent "VERB METHOD PATH"
// and answers "ok NANOSECONDS_OF_CPU [REPLY]" or "failed CAUSE", until the connection closes.
package ranks

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/site"
)

// Verb is what every rank does in a step.
type Verb string

// The verbs. Ranks with MPI know only the first six.
const (
	Fill   Verb = "fill"   // make a buffer with the rank's data
	Clear  Verb = "clear"  // make a buffer without it
	Write  Verb = "write"  // open, write, close
	Store  Verb = "store"  // open, write, fsync, close
	Read   Verb = "read"   // open, read, close
	Check  Verb = "check"  // compare the buffer with the rank's data, and free it
	Sync   Verb = "sync"   // fsync the file, or all under the directory
	Evict  Verb = "evict"  // drop the same from this node's page cache
	Warm   Verb = "warm"   // read the same into it
	Verify Verb = "verify" // compare a share of the global file with what belongs there

	startWatch Verb = "watch"
	stopWatch  Verb = "unwatch"
)

// Method is how a rank moves its data.
type Method string

// The methods. The last three need ranks with MPI.
const (
	Raw      Method = "raw"
	Strided  Method = "strided"
	Blocks   Method = "blocks"
	MPIIO    Method = "mpiio"
	PerNode  Method = "pernode" // MPIIO, with ROMIO told to aggregate on each simulated node
	TwoPhase Method = "twophase"
)

// Name is the file that a rank opens.
func (m Method) Name(rank int) string {
	if m == Blocks {
		return lattice.BlockName(rank)
	}
	return lattice.FileName
}

// Config says where the ranks run.
type Config struct {
	Shape    lattice.Shape
	Nodes    int
	Launcher *site.Launcher // nil if the nodes are simulated
	Listen   string         // host:port at which ranks can reach this process
	Dir      string         // a directory that all nodes see
}

// Node is where a rank runs.
func (c Config) Node(rank int) int { return rank * c.Nodes / c.Shape.Ranks() }

// Group is a set of running ranks.
type Group struct {
	ranks  []rank
	ended  context.Context // the process that started the ranks has exited
	stop   context.CancelFunc
	output strings.Builder // of that process; read only once it has ended
}

type rank struct {
	conn net.Conn
	in   *bufio.Reader
	host string
}

const (
	startTimeout = 5 * time.Minute
	stopTimeout  = 5 * time.Second
)

// Start runs ranks that use no MPI.
func Start(ctx context.Context, cfg Config) (*Group, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	return start(ctx, cfg, nil, func(contact string) []string {
		if cfg.Launcher == nil {
			return []string{self, Subcommand, contact, allRanks}
		}
		return cfg.Launcher.Command([]string{self, Subcommand, contact, nodeRanks})
	})
}

func start(ctx context.Context, cfg Config, env []string, command func(contact string) []string) (*Group, error) {
	listener, err := net.Listen("tcp", cfg.Listen)
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "listening for the ranks: %w", err)
	}
	defer listener.Close()
	token := rand.Text()
	path, err := contact{listener.Addr().String(), token, cfg.Nodes, cfg.Shape}.save(cfg.Dir)
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "leaving the ranks their instructions: %w", err)
	}
	defer os.Remove(path)

	g := &Group{ranks: make([]rank, cfg.Shape.Ranks())}
	argv := command(path)
	if err := g.launch(argv, env); err != nil {
		return nil, exit.Errorf(exit.Unable, "starting the ranks: %w", err)
	}
	waiting, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	context.AfterFunc(g.ended, cancel)
	context.AfterFunc(waiting, func() { listener.Close() })
	for joined := 0; joined < len(g.ranks); {
		conn, err := listener.Accept()
		if err != nil {
			g.stop()
			g.Close()
			return nil, cmp.Or(ctx.Err(), exit.Errorf(exit.Unable, "%s started %d of %d ranks%s", argv[0], joined, len(g.ranks), g.outputSummary()))
		}
		if g.admit(conn, token) {
			joined++
		} else {
			conn.Close()
		}
	}
	return g, nil
}

func (g *Group) launch(argv, env []string) error {
	running, stop := context.WithCancel(context.Background())
	cmd := exec.CommandContext(running, argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), env...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &g.output, &g.output, stopTimeout
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	if err := cmd.Start(); err != nil {
		stop()
		return err
	}
	ended, end := context.WithCancel(context.Background())
	g.ended, g.stop = ended, stop
	go func() {
		defer end()
		_ = cmd.Wait() // the ranks' answers are the result
	}()
	return nil
}

func (g *Group) admit(conn net.Conn, token string) bool {
	r := rank{conn: conn, in: bufio.NewReader(conn)}
	_ = conn.SetDeadline(time.Now().Add(stopTimeout))
	hello, err := r.in.ReadSlice(0)
	_ = conn.SetDeadline(time.Time{})
	if err != nil {
		return false
	}
	var claim []byte
	var i uint
	if _, err := fmt.Sscan(string(hello[:len(hello)-1]), &claim, &i, &r.host); err != nil ||
		subtle.ConstantTimeCompare(claim, []byte(token)) == 0 || i >= uint(len(g.ranks)) || g.ranks[i].conn != nil {
		return false
	}
	g.ranks[i] = r
	return true
}

// Span is how long a step took, and the processor time of all its ranks.
type Span struct {
	Wall, CPU time.Duration
	replies   []string
}

// ErrBroken is in the error of a step after which the group can take no more.
var ErrBroken = errors.New("the ranks have stopped")

// Do has every rank take one step, on the file that path names for it, and waits for them all.
func (g *Group) Do(ctx context.Context, verb Verb, method Method, path func(rank int) string) (Span, error) {
	orders := make([]string, len(g.ranks))
	for i := range orders {
		orders[i] = fmt.Sprintf("%s %s %s\x00", verb, method, path(i))
	}
	defer context.AfterFunc(ctx, g.stop)()
	defer context.AfterFunc(g.ended, g.interrupt)()

	began := time.Now()
	for i, r := range g.ranks {
		_, _ = io.WriteString(r.conn, orders[i]) // a lost rank shows in its answer
	}
	var span Span
	var failed, lost error
	for i, r := range g.ranks {
		answer, err := r.in.ReadString(0)
		status, detail, _ := strings.Cut(strings.TrimSuffix(answer, "\x00"), " ")
		number, reply, replied := strings.Cut(detail, " ")
		switch cpu, _ := strconv.ParseInt(number, 10, 64); {
		case err != nil:
			lost = ErrBroken
			g.stop()
		case status == "ok":
			if span.CPU += time.Duration(cpu); replied {
				span.replies = append(span.replies, reply)
			}
		case failed == nil:
			failed = fmt.Errorf("rank %d on %s: %s", i, r.host, detail)
		}
	}
	span.Wall = time.Since(began)
	switch {
	case ctx.Err() != nil:
		return span, ctx.Err()
	case lost != nil && failed == nil:
		return span, fmt.Errorf("%w during a %s%s", lost, verb, g.outputSummary())
	case lost != nil:
		return span, fmt.Errorf("%w; %w", failed, lost)
	}
	return span, failed
}

// interrupt ends every wait for an answer, leaving time for those that have arrived.
func (g *Group) interrupt() {
	for _, r := range g.ranks {
		_ = r.conn.SetDeadline(time.Now().Add(time.Second))
	}
}

// Close dismisses the ranks and waits until they have gone.
func (g *Group) Close() {
	for _, r := range g.ranks {
		if r.conn != nil {
			r.conn.Close()
		}
	}
	defer g.stop()
	defer time.AfterFunc(stopTimeout, g.stop).Stop()
	<-g.ended.Done()
}

func (g *Group) outputSummary() string {
	<-g.ended.Done()
	return summarise(g.output.String())
}

// summarise makes the start of a tool's output fit at the end of a message.
func summarise(output string) string {
	var words []string
	for _, word := range strings.Fields(output) {
		if strings.Trim(word, "-=*") != "" && len(words) < 90 {
			words = append(words, word)
		}
	}
	if len(words) == 0 {
		return ""
	}
	return ": " + strings.Join(words, " ")
}
