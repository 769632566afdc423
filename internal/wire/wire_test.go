package wire

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"go.uber.org/goleak"

	"github.com/lexfs/lexfs/internal/wire/wiretest"
)

var (
	methodEcho = NewMethod[[]byte, []byte]("test.echo")
	methodTest = NewMethod[int, int]("test.int")
	methodList = NewMethod[[]string, []string]("test.list")
	bulkSink   = NewBulk("test.sink")
)

func config(node, nodes int) Config {
	return Config{Job: "job", Node: node, Nodes: nodes, Secret: []byte("a secret that never travels"), Version: "1",
		Listen: "127.0.0.1:0", PeerTimeout: time.Minute, Log: zerolog.Nop()}
}

func listen(t testing.TB, cfg Config) *Endpoint {
	t.Helper()
	e, err := Listen(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { e.Close() })
	methodEcho.Serve(e, func(_ int, b []byte) ([]byte, error) { return b, nil })
	bulkSink.Serve(e, func(*Transfer) (Reply, error) { return Reply{}, nil })
	return e
}

type job []*Endpoint

func startJob(t testing.TB, nodes int, change func(*Config)) job {
	t.Helper()
	var j job
	for node := range nodes {
		cfg := config(node, nodes)
		if change != nil {
			change(&cfg)
		}
		j = append(j, listen(t, cfg))
	}
	for node, other := range j {
		addr := other.Addr()
		for _, e := range j {
			e.SetPeer(node, addr)
		}
	}
	return j
}

func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	for end := time.Now().Add(time.Minute); !ok(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("never happened: %s", what)
		}
	}
}

func noise(seed, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(b)
	return b
}

func cut(b []byte) [][]byte { return [][]byte{b[:len(b)/3], nil, b[len(b)/3:]} }

func checkEcho(e *Endpoint, to, size int) error {
	back, err := methodEcho.Call(e, to, noise(size, size))
	if err == nil && !bytes.Equal(back, noise(size, size)) {
		err = fmt.Errorf("the echo of %d bytes differs", size)
	}
	return err
}

func checkSend(e *Endpoint, to, size int) error {
	_, err := bulkSink.Send(e, to, nil, cut(make([]byte, size)))
	return err
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEverySizeComesBack(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		j := startJob(t, 2, func(c *Config) { c.Encrypt = encrypt })
		for to := range j {
			for _, size := range []int{0, 1, 4608, streamWindow, 100_000, MaxHead - 5} {
				if err := checkEcho(j[0], to, size); err != nil {
					t.Fatalf("encrypt %v, to node %d: %v", encrypt, to, err)
				}
			}
		}
	}
}

func TestErrorsSurviveTheTrip(t *testing.T) {
	j := startJob(t, 2, nil)
	causes := []error{fmt.Errorf("write \xff: %w", syscall.EDQUOT), fmt.Errorf("node 7: %w", ErrDead), errors.New("plain"), errors.New("")}
	methodTest.Serve(j[1], func(_, i int) (int, error) { return 0, causes[i] })
	bulkTest.Serve(j[1], func(t *Transfer) (Reply, error) { return Reply{}, causes[len(t.Head)] })
	for i, want := range causes {
		_, called := methodTest.Call(j[0], 1, i)
		_, sent := bulkTest.Send(j[0], 1, make([]byte, i), nil)
		for _, err := range []error{called, sent} {
			if err == nil || err.Error() != want.Error() {
				t.Fatalf("got %v, want %v", err, want)
			}
			for _, target := range []error{syscall.EDQUOT, syscall.EIO, ErrDead} {
				if errors.Is(err, target) != errors.Is(want, target) {
					t.Errorf("%v: errors.Is(%v) changed", want, target)
				}
			}
		}
	}
}

func TestCallsCarryAnyBytesAndShareNoMemory(t *testing.T) {
	j := startJob(t, 2, nil)
	var kept []string
	methodList.Serve(j[0], func(from int, s []string) ([]string, error) {
		s[0] = strconv.Itoa(from)
		kept = s
		return s, nil
	})
	for from, e := range j {
		sent := []string{"mine", "\xff\xfe", "", "é\x00"}
		got, err := methodList.Call(e, 0, sent)
		if err != nil || got[0] != strconv.Itoa(from) || !slices.Equal(got[1:], sent[1:]) || sent[0] != "mine" || &got[0] == &kept[0] {
			t.Errorf("node %d sent %q and got %q, %v", from, sent, got, err)
		}
	}
}

func TestBadCallsAreRefused(t *testing.T) {
	j := startJob(t, 2, nil)
	for to, e := range j {
		methodList.Serve(e, func(int, []string) ([]string, error) { return []string{string(make([]byte, MaxHead))}, nil })
		_, largeReply := methodList.Call(j[0], to, nil)
		_, wrongType := Method[int, int](methodList).Call(j[0], to, 3)
		_, unknown := methodTest.Call(j[0], to, 0)
		for name, c := range map[string][2]error{
			"large request": {checkEcho(j[0], to, MaxHead), syscall.EMSGSIZE},
			"large reply":   {largeReply, syscall.EMSGSIZE},
			"wrong type":    {wrongType, syscall.EINVAL},
			"no such node":  {checkEcho(j[0], 2, 1), syscall.EINVAL},
			"not served":    {unknown, syscall.ENOSYS},
			"a good call":   {checkEcho(j[0], to, 1), nil},
		} {
			if !errors.Is(c[0], c[1]) {
				t.Errorf("%s to node %d: got %v, want %v", name, to, c[0], c[1])
			}
		}
	}
}

func TestSupervisorCallsWithoutListening(t *testing.T) {
	cfg := config(0, 1)
	cfg.Listen = fmt.Sprintf("@lexfs-test,%d", rand.Uint64())
	daemon := listen(t, cfg)
	cfg.Node, cfg.Listen = Supervisor, ""
	supervisor := listen(t, cfg)
	supervisor.SetPeer(0, daemon.Addr())
	if err := errors.Join(checkEcho(supervisor, 0, 100_000), checkSend(supervisor, 0, 100_000)); err != nil || supervisor.Addr() != "" {
		t.Fatalf("address %q: %v", supervisor.Addr(), err)
	}
}

func liveMemory() int64 {
	runtime.GC()
	runtime.GC() // pools empty in two steps
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc + m.StackInuse)
}

func TestInboundMemoryIsBounded(t *testing.T) {
	const nodes, each, receive = 17, 4, 2 << 20
	j := startJob(t, nodes, func(c *Config) { c.Receive = receive })
	var blocked, wg sync.WaitGroup
	blocked.Add((nodes - 1) * each)
	release, payload := make(chan struct{}), [][]byte{make([]byte, 1<<20)}
	bulkTest.Serve(j[0], func(t *Transfer) (_ Reply, err error) {
		for i := 0; i < 3 && err == nil; i++ { // far enough to borrow a scratch buffer
			_, err = t.Next(t.Len / 4)
		}
		blocked.Done()
		<-release
		return Reply{}, err
	})
	before := liveMemory()
	for _, e := range j[1:] {
		for range each {
			wg.Go(func() {
				if _, err := bulkTest.Send(e, 0, nil, payload); err != nil {
					t.Error(err)
				}
			})
		}
	}
	blocked.Wait()
	// Both ends of each connection are in this figure.
	perConnection := (liveMemory() - before - receive) / ((nodes - 1) * each)
	if t.Logf("%d KiB for each connection", perConnection>>10); perConnection > 80<<10 {
		t.Error("that is too much")
	}
	if err := errors.Join(j[1].Ping(0), checkSend(j[1], 0, MaxPayload)); err != nil {
		t.Errorf("with no scratch left: %v", err)
	}
	close(release)
	wg.Wait()
}

func TestPeersThatAreNeverSpokenToCostLittle(t *testing.T) {
	const nodes = 1024
	before, network := liveMemory(), new(wiretest.Memory)
	j := startJob(t, nodes, func(c *Config) { c.Network, c.PeerTimeout = network, time.Hour })
	if err := errors.Join(checkEcho(j[5], 1000, 100), checkSend(j[1000], 5, 100_000)); err != nil {
		t.Fatal(err)
	}
	perPair := (liveMemory() - before) / (nodes * nodes)
	if t.Logf("%d bytes for each pair of nodes", perPair); perPair > 128 {
		t.Error("that is too much")
	}
}
