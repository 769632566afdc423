package wire

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"go.uber.org/goleak"
)

const (
	methodEcho ID = 64 + iota
	methodTest
	methodOther
	methodThird
)

func config(node, nodes int) Config {
	return Config{Job: "job", Node: node, Nodes: nodes, Secret: []byte("a secret that never travels"), Version: "1",
		Listen: "127.0.0.1:0", PeerTimeout: time.Minute, Log: zerolog.Nop()}
}

func echo(r *Request) ([]byte, error) {
	reply := r.Reply(length(r.Payload))
	for _, p := range r.Payload {
		reply = reply[copy(reply, p):]
	}
	return r.Head, nil
}

func listen(t testing.TB, cfg Config) *Endpoint {
	t.Helper()
	e, err := Listen(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { e.Close() })
	e.Handle(methodEcho, Data, echo)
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
	for _, e := range j {
		for node, other := range j {
			e.SetPeer(node, other.Addr())
		}
	}
	return j
}

func (j job) handle(m ID, lane Lane, h Handler) {
	for _, e := range j {
		e.Handle(m, lane, h)
	}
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

func checkEcho(e *Endpoint, to, headSize, size int) error {
	head, payload, got := noise(size+1, headSize), noise(size, size), make([]byte, size+7)
	back, n, err := e.Call(Call{To: to, Method: methodEcho, Head: head, Payload: cut(payload), Into: cut(got)})
	if err == nil && (!bytes.Equal(back, head) || !bytes.Equal(got[:n], payload)) {
		err = fmt.Errorf("the echo of %d+%d bytes differs", headSize, size)
	}
	return err
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEverySizeComesBack(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		j := startJob(t, 2, func(c *Config) { c.Encrypt = encrypt })
		for to := range j {
			for _, head := range []int{0, 9, MaxHead} {
				for _, size := range []int{0, 1, 1024, 1025, 4608, maxInline, maxInline + 1, 100_000, MaxPayload} {
					if err := checkEcho(j[0], to, head, size); err != nil {
						t.Fatalf("encrypt %v, to node %d: %v", encrypt, to, err)
					}
				}
			}
		}
	}
}

func TestErrorsSurviveTheTrip(t *testing.T) {
	j := startJob(t, 2, nil)
	causes := []error{fmt.Errorf("write \xff: %w", syscall.EDQUOT), fmt.Errorf("node 7: %w", ErrDead), errors.New("plain")}
	for _, e := range j {
		Serve(e, methodTest, func(_, i int) (int, error) { return 0, causes[i] })
	}
	for i, want := range causes {
		_, err := Ask[int, int](j[0], 1, methodTest, i)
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

func TestAskCarriesAnyBytes(t *testing.T) {
	type names struct {
		From  int
		Names []string
	}
	j := startJob(t, 2, nil)
	for _, e := range j {
		Serve(e, methodTest, func(from int, s []string) (names, error) { return names{from, s}, nil })
	}
	want := []string{"\xff\xfe", "", "é\x00"}
	got, err := Ask[[]string, names](j[1], 0, methodTest, want)
	if err != nil || got.From != 1 || !slices.Equal(got.Names, want) {
		t.Fatalf("got %+v, %v", got, err)
	}
	if _, err := Ask[int, names](j[1], 0, methodTest, 3); !errors.Is(err, syscall.EINVAL) {
		t.Fatalf("a request of the wrong type: %v", err)
	}
}

func TestBadCallsAreRefused(t *testing.T) {
	j := startJob(t, 2, nil)
	j.handle(methodTest, Data, func(r *Request) ([]byte, error) { r.Reply(MaxPayload + 1); return nil, nil })
	j.handle(methodOther, Control, func(*Request) ([]byte, error) { return make([]byte, MaxHead+1), nil })
	j[0].Handle(methodThird, Data, echo)
	big := make([]byte, MaxPayload+1)
	for name, c := range map[string]struct {
		call Call
		want syscall.Errno
	}{
		"large head":         {Call{To: 1, Method: methodEcho, Head: big[:MaxHead+1]}, syscall.EMSGSIZE},
		"large payload":      {Call{To: 1, Method: methodEcho, Payload: cut(big)}, syscall.EMSGSIZE},
		"large reply":        {Call{To: 1, Method: methodTest, Into: cut(big)}, syscall.EMSGSIZE},
		"large reply head":   {Call{To: 1, Method: methodOther}, syscall.EMSGSIZE},
		"no room for reply":  {Call{To: 1, Method: methodEcho, Payload: cut(big[:9]), Into: cut(big[9:17])}, syscall.EMSGSIZE},
		"payload on control": {Call{To: 1, Method: methodOther, Payload: cut(big[:9])}, syscall.EINVAL},
		"no such node":       {Call{To: 2, Method: methodEcho}, syscall.EINVAL},
		"unknown here":       {Call{To: 1, Method: 200}, syscall.ENOSYS},
		"unknown there":      {Call{To: 1, Method: methodThird}, syscall.ENOSYS},
	} {
		if _, _, err := j[0].Call(c.call); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
	if err := checkEcho(j[0], 1, 1, 1); err != nil {
		t.Fatal(err)
	}
}

func TestReplyCanBeShortened(t *testing.T) {
	j := startJob(t, 2, nil)
	j.handle(methodTest, Backing, func(r *Request) ([]byte, error) {
		copy(r.Reply(MaxPayload), "abcdef")
		r.Reply(int(r.Head[0]))
		return nil, nil
	})
	for i := range 14 { // more than the reply memory, so a leak would hang
		got := make([]byte, 6)
		_, n, err := j[0].Call(Call{To: i % 2, Method: methodTest, Head: []byte{byte(i % 7)}, Into: cut(got)})
		if err != nil || n != i%7 || !strings.HasPrefix("abcdef", string(got[:n])) {
			t.Fatalf("got %q, %v", got[:n], err)
		}
	}
}

func TestSupervisorCallsWithoutListening(t *testing.T) {
	cfg := config(0, 1)
	cfg.Listen = fmt.Sprintf("@lexfs-test-%d", rand.Uint64())
	daemon := listen(t, cfg)
	cfg.Node, cfg.Listen = Supervisor, ""
	supervisor := listen(t, cfg)
	supervisor.SetPeer(0, daemon.Addr())
	if err := checkEcho(supervisor, 0, 10, 100_000); err != nil || supervisor.Addr() != "" {
		t.Fatalf("address %q: %v", supervisor.Addr(), err)
	}
}
