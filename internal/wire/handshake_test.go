package wire

import (
	"bytes"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
	"github.com/lexfs/lexfs/internal/wire/internal/stream"
)

func TestMismatchesAreRefusedAndNamed(t *testing.T) {
	j := startJob(t, 3, nil)
	if err := checkEcho(j[2], 0, 1); err != nil {
		t.Fatal(err)
	}
	methodTest.Serve(j[0], func(int, int) (int, error) { t.Error("a handler ran"); return 0, nil })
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
		e.SetPeer(0, j[0].Addr())
		if _, err := methodTest.Call(e, 0, 0); !errors.Is(err, ErrDead) || !errors.Is(err, ErrRefused) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	if err := errors.Join(checkEcho(j[1], 0, 1), checkEcho(j[2], 0, 1)); err != nil {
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
		if err := checkSend(j[0], node, 1); !errors.Is(err, ErrDead) || !strings.Contains(err.Error(), want) {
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
		_, err := bulkSink.Send(j[0], 1, nil, cut(noise(7, 100)))
		if err = errors.Join(err, checkEcho(j[0], 1, 100)); err != nil {
			t.Fatal(err)
		}
		network.mu.Lock()
		seen := bytes.Clone(network.seen.Bytes())
		network.mu.Unlock()
		if bytes.Contains(seen, j[0].cfg.Secret) || bytes.Contains(seen, noise(100, 100)) == encrypt || bytes.Contains(seen, noise(7, 100)) == encrypt {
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
	if err := checkEcho(j[0], 1, 100_000); err != nil {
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

// rawBulk passes the handshake as from, and leaves the messages to the test.
func rawBulk(t *testing.T, from *Endpoint, to int, b *Bulk) (*connection, *stream.Stream) {
	t.Helper()
	c, err := from.peer(to).dial(slotID{Bulk: b.name})
	if err != nil {
		t.Fatal(err)
	}
	return c, stream.New(c.secured, from.scratch)
}

func sendRaw(t *testing.T, s *stream.Stream, h frame.Header, rest int) {
	t.Helper()
	var b [frame.Size]byte
	h.Encode(b[:])
	s.Put(append(b[:], make([]byte, rest)...))
	if err := s.Flush(); err != nil {
		t.Fatal(err)
	}
}

func TestMalformedRequestsEndTheConnection(t *testing.T) {
	for name, c := range map[string]struct {
		frame.Header
		rest int
	}{
		"no kind":              {},
		"a reply":              {frame.Header{Kind: frame.Reply}, 0},
		"huge head":            {frame.Header{Kind: frame.Send, Head: MaxHead + 1}, 0},
		"huge payload":         {frame.Header{Kind: frame.Send, Numbers: Reply{MaxPayload + 1}}, 0},
		"negative payload":     {frame.Header{Kind: frame.Fetch, Numbers: Reply{-1}}, 0},
		"more than announced":  {frame.Header{Kind: frame.Send, Numbers: Reply{10}}, 11},
		"a fetch with payload": {frame.Header{Kind: frame.Fetch, Numbers: Reply{10}}, 10},
	} {
		j := startJob(t, 2, nil)
		j.serve(bulkTest, func(*Transfer) (Reply, error) { t.Errorf("%s: a handler ran", name); return Reply{}, nil })
		_, s := rawBulk(t, j[0], 1, bulkTest)
		sendRaw(t, s, c.Header, c.rest)
		if _, err := frame.Read(s, new([]byte)); err == nil || !j[1].Dead(0) {
			t.Errorf("%s: dead %v, %v", name, j[1].Dead(0), err)
		}
	}
}
