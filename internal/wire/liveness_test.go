package wire

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
)

const shortTimeout = 2 * time.Second

func hasty(c *Config) { c.PeerTimeout = shortTimeout }

// TestChild is node 1 of a job of two, when another test runs it as a process.
func TestChild(t *testing.T) {
	if os.Getenv("WIRE_CHILD") == "" {
		return
	}
	fmt.Println(listen(t, config(1, 2)).Addr())
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func startChild(t *testing.T) (*os.Process, string) {
	t.Helper()
	cmd := exec.Command(os.Args[0], "-test.run=^TestChild$")
	cmd.Env = append(os.Environ(), "WIRE_CHILD=1")
	_, err1 := cmd.StdinPipe()
	out, err2 := cmd.StdoutPipe()
	if err := errors.Join(err1, err2, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	addr, err := bufio.NewReader(out).ReadString('\n')
	if err != nil {
		t.Fatal(err)
	}
	return cmd.Process, strings.TrimSpace(addr)
}

func expectDeath(t *testing.T, e *Endpoint, node int) {
	t.Helper()
	start := e.ticks.Load()
	var wg sync.WaitGroup
	for i, size := range slices.Repeat([]int{1, MaxHead / 2}, maxConnections+2) { // enough to wait for a slot
		try := checkSend
		if i < 2 {
			try = checkEcho
		}
		wg.Go(func() {
			err := try(e, node, size)
			if !errors.Is(err, ErrDead) || !errors.Is(err, syscall.EIO) || errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("a call of %d bytes: %v", size, err)
			}
		})
	}
	wg.Wait()
	if ticks := e.ticks.Load() - start; !e.Dead(node) || ticks > 2*ticksPerTimeout {
		t.Errorf("dead %v after %d ticks", e.Dead(node), ticks)
	}
}

func TestKilledAndStoppedPeersDie(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			child, addr := startChild(t)
			cfg := config(0, 2)
			hasty(&cfg)
			e := listen(t, cfg)
			e.SetPeer(1, addr)
			if err := errors.Join(checkEcho(e, 1, 1), checkSend(e, 1, 1), child.Signal(signal)); err != nil {
				t.Fatal(err)
			}
			eventually(t, "the signal takes effect", func() bool {
				stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", child.Pid))
				return strings.Contains(string(stat), ") T") || strings.Contains(string(stat), ") Z")
			})
			expectDeath(t, e, 1)
		})
	}
}

func TestDeathSpreadsAndFences(t *testing.T) {
	t.Parallel()
	const nodes, victim = 6, 3
	// Only node 0 can notice: the others have a minute's patience, and can reach the victim.
	j := startJob(t, nodes, func(c *Config) {
		if c.Node == 0 {
			hasty(c)
		}
	})
	var told [nodes]atomic.Int32
	for node, e := range j {
		e.OnDead(func(dead int) { told[node].Add(1 << dead) })
	}
	network := j.through(t, 0, victim)
	if err := errors.Join(checkEcho(j[0], victim, 1), checkEcho(j[victim], 1, 1)); err != nil {
		t.Fatal(err)
	}
	network.silent.Store(true)
	expectDeath(t, j[0], victim)
	for node := range j {
		if node != victim {
			eventually(t, "each is told once", func() bool { return told[node].Load() == 1<<victim })
		}
	}
	if err := checkEcho(j[victim], 1, 1); !errors.Is(err, ErrDead) || !strings.Contains(err.Error(), "declared dead") {
		t.Errorf("the victim's own call: %v", err)
	}
	eventually(t, "the victim gives up the job", func() bool { return j[victim].Dead(5) })
	if err := checkEcho(j[1], 5, 1); err != nil {
		t.Errorf("between survivors: %v", err)
	}
	late := make(chan int)
	if j[1].OnDead(func(dead int) { late <- dead }); <-late != victim {
		t.Error("a late watcher was told of another node")
	}
}

func TestIdleJobNoticesADeath(t *testing.T) {
	t.Parallel()
	j := startJob(t, 4, hasty)
	j.through(t, 1, 2).silent.Store(true)
	if c := j[1].peer(2).client.Load(); c != nil {
		c.close()
	}
	eventually(t, "node 0 hears of node 2", func() bool { return j[0].Dead(2) })
}

func TestCutOffNodeLosesAllPeersTogether(t *testing.T) {
	t.Parallel()
	const nodes = 16
	cfg := config(0, nodes)
	cfg.PeerTimeout = time.Second
	e, nowhere := listen(t, cfg), newRelay(t, "")
	for node := 1; node < nodes; node++ {
		e.SetPeer(node, nowhere.Addr().String())
	}
	for node := 1; node < nodes; node++ {
		eventually(t, "it is dead", func() bool { return e.Dead(node) })
	}
	if ticks := e.ticks.Load(); ticks >= 3*deadTicks {
		t.Errorf("it took %d ticks", ticks)
	}
}

func TestIdleTrafficDoesNotGrowWithTheJob(t *testing.T) {
	t.Parallel()
	j := startJob(t, 16, hasty)
	j[0].Watch(9)
	eventually(t, "the watched node is asked", func() bool { return j[9].peer(0).incarnation.Load() != nil })
	eventually(t, "a timeout passes", func() bool { return j[5].ticks.Load() > ticksPerTimeout })
	// A ping to one neighbour and an answer to the other.
	if s := j[5].Stats(); s.Connections > 2 || s.MessagesSent > j[5].ticks.Load()+j[4].ticks.Load() {
		t.Errorf("%+v", s)
	}
}

func TestPeerWithNoAddress(t *testing.T) {
	t.Parallel()
	cfg := config(0, 2)
	hasty(&cfg)
	e, other := listen(t, cfg), listen(t, config(1, 2))
	other.SetPeer(0, e.Addr())
	if err := other.Ping(0); err != nil {
		t.Fatal(err)
	}
	eventually(t, "a timeout passes", func() bool { return e.ticks.Load() > ticksPerTimeout })
	time.AfterFunc(10*time.Millisecond, func() { e.SetPeer(1, other.Addr()) })
	if err := e.Ping(1); err != nil {
		t.Errorf("a node that was slow to be named: %v", err)
	}
	if err := e.Ping(Supervisor); !errors.Is(err, ErrDead) {
		t.Errorf("a node that is never named: %v", err)
	}
}

func TestNetworkThatPassesOnlyHeartbeats(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, hasty)
	network := j.through(t, 0, 1)
	network.budget.Store(100_000)
	network.linger.Store(int64(shortTimeout * 2 / 3))
	bulkTest.Serve(j[1], func(t *Transfer) (Reply, error) { return Reply{}, t.Write(cut(make([]byte, t.Len))) })
	if _, err := bulkTest.Fetch(j[0], 1, nil, cut(make([]byte, MaxPayload))); !errors.Is(err, ErrDead) || !strings.Contains(err.Error(), "MTU") {
		t.Errorf("got %v", err)
	}
}

func TestLargeCallThatNeverGetsThrough(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, hasty)
	network := j.through(t, 0, 1)
	network.budget.Store(100_000)
	network.linger.Store(int64(shortTimeout * 2 / 3))
	if err := checkEcho(j[0], 1, MaxHead/2); !errors.Is(err, ErrDead) {
		t.Errorf("got %v", err)
	}
}

// The kernel gives up on a socket that stays full, so the senders lose their connections again and again.
func TestSlowHandlerIsNotADeath(t *testing.T) {
	t.Parallel()
	j, data := startJob(t, 3, hasty), noise(1, MaxPayload)
	got, release := make([]byte, len(data)), make(chan struct{})
	methodTest.Serve(j[2], func(int, int) (int, error) { <-release; return 0, nil })
	bulkTest.Serve(j[2], func(t *Transfer) (Reply, error) {
		select {
		case <-release:
		case <-time.After(shortTimeout * 3 / 4):
		}
		n, _ := t.Read([][]byte{got[len(got)-t.Len:]})
		return Reply{int64(n)}, nil
	})
	var wg sync.WaitGroup
	wg.Go(func() {
		if _, err := methodTest.Call(j[0], 2, 0); err != nil {
			t.Error(err)
		}
	})
	wg.Go(func() {
		for rest := data; len(rest) > 0; {
			r, err := bulkTest.Send(j[0], 2, nil, cut(rest))
			if rest = rest[r[0]:]; err != nil {
				t.Error(err)
				return
			}
		}
	})
	eventually(t, "the stalls would have added up", func() bool { return j[0].ticks.Load() > 3*ticksPerTimeout })
	close(release)
	if wg.Wait(); !slices.Equal(got, data) {
		t.Error("the wrong bytes arrived")
	}
}

func TestPeerThatStallsMidTransferDies(t *testing.T) {
	t.Parallel()
	j := startJob(t, 4, func(c *Config) {
		if c.Node == 0 {
			hasty(c)
		}
	})
	j.through(t, 0, 2).silent.Store(true)
	read := make(chan int)
	bulkTest.Serve(j[0], func(t *Transfer) (Reply, error) {
		n, err := t.Read(cut(make([]byte, t.Len)))
		read <- n
		return Reply{}, err
	})
	_, s := rawBulk(t, j[2], 0, bulkTest)
	sendRaw(t, s, frame.Header{Kind: frame.Send, Numbers: Reply{MaxPayload}}, 20_000)
	if n := <-read; n != 20_000 || !j[0].Dead(2) {
		t.Errorf("dead %v after %d bytes", j[0].Dead(2), n)
	}
}

func TestCloseAnswersThenEndsCalls(t *testing.T) {
	t.Parallel()
	j := startJob(t, 4, hasty)
	blocked, release, result := make(chan struct{}), make(chan struct{}), make(chan error)
	defer close(release)
	methodTest.Serve(j[0], func(int, int) (int, error) { close(blocked); <-release; return 0, nil })
	go func() {
		_, err := methodTest.Call(j[1], 0, 0)
		result <- err
	}()
	<-blocked
	if err := checkSend(j[3], 1, 1); err != nil {
		t.Fatal(err)
	}
	methodTest.Serve(j[1], func(int, int) (int, error) { go j[1].Close(); return 7, nil })
	if n, err := methodTest.Call(j[0], 1, 0); n != 7 {
		t.Errorf("the last reply: %v", err)
	}
	if err := <-result; !errors.Is(err, syscall.EIO) {
		t.Errorf("the closing node's own call: %v", err)
	}
	for _, err := range []error{j[0].Ping(1), checkSend(j[3], 1, MaxPayload)} {
		if !errors.Is(err, ErrDead) || !strings.Contains(err.Error(), "has left") {
			t.Errorf("a call to the closed node: %v", err)
		}
	}
}

func TestTransfersSpreadOverLinksAndOutliveSome(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, func(c *Config) { c.Listen = "127.0.0.1:0,127.0.0.1:0,127.0.0.1:0" })
	var links []*relay
	var addrs []string
	for _, addr := range splitAddrs(j[1].Addr()) {
		links = append(links, newRelay(t, addr))
		addrs = append(addrs, links[len(links)-1].Addr().String())
	}
	// The last address leads to the wrong daemon, as that of a container bridge would.
	j[0].SetPeer(1, strings.Join(append(addrs, splitAddrs(j[0].Addr())[0]), ","))
	burst := func() {
		var arrived, wg sync.WaitGroup
		arrived.Add(maxConnections)
		bulkTest.Serve(j[1], func(*Transfer) (Reply, error) { arrived.Done(); arrived.Wait(); return Reply{}, nil })
		for range maxConnections {
			wg.Go(func() {
				if _, err := bulkTest.Send(j[0], 1, nil, cut(make([]byte, 100_000))); err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
	}
	burst()
	for i, link := range links {
		if link.mu.Lock(); len(link.sockets) < 4 {
			t.Errorf("link %d carries %d connections", i, len(link.sockets)/2)
		}
		link.mu.Unlock()
	}
	for _, link := range links[:2] {
		link.Close()
		link.cut()
		burst()
	}
}
