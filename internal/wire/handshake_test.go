package wire

import (
	"bytes"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/mem"
)

func TestMismatchesAreRefusedAndNamed(t *testing.T) {
	j := startJob(t, 3, nil)
	if err := checkEcho(j[2], 0, 1, 1); err != nil {
		t.Fatal(err)
	}
	j[0].Handle(methodTest, Control, func(*Request) ([]byte, error) { t.Error("a handler ran"); return nil, nil })
	for want, change := range map[string]func(*Config){
		"the secret differs": func(c *Config) { c.Secret = []byte("guess") },
		`job "other"`:        func(c *Config) { c.Job = "other" },
		`version "2"`:        func(c *Config) { c.Version = "2" },
		"--encrypt":          func(c *Config) { c.Encrypt = true },
		"--nodes 4":          func(c *Config) { c.Nodes = 4 },
		"already joined":     func(c *Config) { c.Node = 2 },
	} {
		cfg := config(1, 3)
		change(&cfg)
		e := listen(t, cfg)
		e.Handle(methodTest, Control, echo)
		e.SetPeer(0, j[0].Addr())
		if _, _, err := e.Call(Call{Method: methodTest}); !errors.Is(err, ErrDead) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	if err := errors.Join(checkEcho(j[1], 0, 1, 1), checkEcho(j[2], 0, 1, 1)); err != nil {
		t.Errorf("the job itself: %v", err)
	}
}

func TestWrongDaemonAtTheAddress(t *testing.T) {
	j := startJob(t, 3, nil)
	if err := j[0].Ping(1); err != nil {
		t.Fatal(err)
	}
	j[0].SetPeer(2, j[1].Addr())
	j[0].SetPeer(1, listen(t, config(1, 3)).Addr())
	for node, want := range map[int]string{1: "restarted", 2: "address given for node 2"} {
		if err := checkEcho(j[0], node, 1, 1); !errors.Is(err, ErrDead) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestWhatAnObserverSees(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		j := startJob(t, 2, func(c *Config) { c.Encrypt = encrypt })
		network := j.through(t, 0, 1)
		network.mu.Lock()
		network.seen = new(bytes.Buffer)
		network.mu.Unlock()
		if err := checkEcho(j[0], 1, 0, 100); err != nil {
			t.Fatal(err)
		}
		network.mu.Lock()
		seen := bytes.Clone(network.seen.Bytes())
		network.mu.Unlock()
		if bytes.Contains(seen, j[0].cfg.Secret) || bytes.Contains(seen, noise(100, 100)) == encrypt {
			t.Errorf("encrypt %v: the observer saw %q", encrypt, seen)
		}

		// The caller's recorded proof does not answer a new challenge.
		c := dial(t, j[1])
		_, _ = c.Write(seen[len(magic)+nonceSize:]) // the daemon may hang up first
		_, _ = io.Copy(io.Discard, c)
		if s := j[1].Stats(); s.Refused != 1 {
			t.Errorf("after a replay: %+v", s)
		}
	}
}

func TestTLSNeedsTheSameHandshake(t *testing.T) {
	e := &Endpoint{cfg: Config{Encrypt: true, Secret: []byte("s")}}
	port, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer port.Close()
	go func() {
		if c, err := port.Accept(); err == nil {
			_, _ = e.encrypt(c, []byte("one"), false)
			c.Close()
		}
	}()
	c, err := net.Dial("tcp", port.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	if _, err := e.encrypt(c, []byte("another"), true); err == nil || !strings.Contains(err.Error(), "not this job's") {
		t.Errorf("got %v", err)
	}
}

func dial(t *testing.T, e *Endpoint) net.Conn {
	t.Helper()
	c, err := net.DialTimeout("tcp", e.Addr(), time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	return c
}

func TestNoiseAndIdleConnectionsAreBounded(t *testing.T) {
	j := startJob(t, 2, nil)
	const noisy, idle = 20, 300
	for seed := range noisy {
		c := dial(t, j[1])
		_, _ = c.Write(noise(seed, 1<<20)) // the daemon hangs up early
		_, _ = io.Copy(io.Discard, c)
	}
	for range idle {
		dial(t, j[1])
	}
	eventually(t, "the oldest are closed", func() bool { return j[1].Stats().Refused >= int64(noisy+idle-j[1].listener.room()) })
	if err := checkEcho(j[0], 1, 1, 100_000); err != nil {
		t.Errorf("the job itself: %v", err)
	}
}

func TestIdleStrangerIsSentAway(t *testing.T) {
	cfg := config(0, 1)
	cfg.PeerTimeout = 100 * time.Millisecond
	if got, _ := io.ReadAll(dial(t, listen(t, cfg))); len(got) > len(magic)+nonceSize {
		t.Errorf("it was told %q", got)
	}
}

// rawStream passes the handshake as from, and leaves the messages to the test.
func rawStream(t *testing.T, from *Endpoint, to int, lane Lane) *outbound {
	t.Helper()
	o, err := from.peer(to).links[lane].dialOnce()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { o.client.Close() })
	return o
}

func sendRaw(t *testing.T, o *outbound, messages ...[]byte) {
	t.Helper()
	for _, m := range messages {
		if err := o.stream.SendMsg(&mem.BufferSlice{mem.SliceBuffer(m)}); err != nil && !errors.Is(err, io.EOF) {
			t.Fatal(err)
		}
	}
}

func TestMalformedRequestsEndTheConnection(t *testing.T) {
	request := func(slot uint32, head, payload int) []byte {
		return frameHeader{kind: kindRequest, method: methodTest, slot: slot, seq: 1, head: head, payload: payload}.encode(nil)
	}
	for name, messages := range map[string][][]byte{
		"short":             {{1, 2, 3}},
		"a reply":           {frameHeader{kind: frameReply}.encode(nil)},
		"no body":           {request(0, 5, 0)},
		"huge slot":         {request(1<<31, 0, 0)},
		"huge payload":      {request(0, 0, 1<<31)},
		"body not as told":  {request(0, 0, 100_000), make([]byte, 100_001)},
		"oversized message": {make([]byte, maxFrame+1)},
	} {
		j := startJob(t, 2, nil)
		j.handle(methodTest, Data, func(*Request) ([]byte, error) { t.Errorf("%s: a handler ran", name); return nil, nil })
		o := rawStream(t, j[0], 1, Data)
		sendRaw(t, o, messages...)
		if err := o.stream.RecvMsg(new(message)); err == nil {
			t.Errorf("%s: answered", name)
		}
		c := j[1].receive[Data]
		eventually(t, "all credit comes back", func() bool { return c.free.TryAcquire(c.size) })
	}
}
