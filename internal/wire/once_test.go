package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Each writer numbers its calls and reuses one buffer, so a repeat, a late call, a torn payload or (under
// the race detector) a payload read after its call all show.
func writeInOrder(t *testing.T, j job) {
	t.Helper()
	const writers, calls = 6, 60
	var applied [writers]atomic.Uint64
	j.handle(methodTest, Data, func(r *Request) ([]byte, error) {
		writer, n := r.Head[0], r.Head[1]
		for _, p := range r.Payload {
			if bytes.Count(p, []byte{n}) != len(p) {
				t.Errorf("writer %d: call %d has a torn payload", writer, n)
			}
		}
		if n%7 == 0 {
			time.Sleep(2 * time.Millisecond)
		}
		return binary.AppendUvarint(nil, applied[writer].Add(1)), nil
	})
	var wg sync.WaitGroup
	for writer := range byte(writers) {
		wg.Go(func() {
			r := rand.New(rand.NewPCG(uint64(writer), 0))
			buf := make([]byte, 150_000)
			for n := byte(1); n <= calls; n++ {
				p := buf[:r.IntN(len(buf))>>r.IntN(8)]
				copy(p, bytes.Repeat([]byte{n}, len(p)))
				head, _, err := j[0].Call(Call{To: 1, Method: methodTest, Head: []byte{writer, n}, Payload: cut(p)})
				if err == nil && n%3 == 0 {
					err = checkEcho(j[0], 1, 3, len(p))
				}
				if err != nil || !bytes.Equal(head, []byte{n}) {
					t.Errorf("writer %d: call %d was applied as %v: %v", writer, n, head, err)
					return
				}
			}
		})
	}
	wg.Wait()
	if j[0].Stats().Reconnects < 5 {
		t.Errorf("too few drops to prove anything: %+v", j[0].Stats())
	}
	for _, c := range []*credit{j[1].receive[Data], j[1].replies[Data]} {
		eventually(t, "all credit comes back", func() bool { return c.free.TryAcquire(c.size) })
	}
	eventually(t, "nothing is held", func() bool { return j[1].peer(0).holding.Load() == 0 })
}

func TestCallsRunOnceDespiteFaults(t *testing.T) {
	var asked atomic.Int64
	writeInOrder(t, startJob(t, 2, func(c *Config) {
		c.Fault = func(int, ID) error {
			if asked.Add(1)%37 == 0 {
				return errors.New("dropped")
			}
			return nil
		}
	}))
}

func TestCallsRunOnceOverABadNetwork(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		j := startJob(t, 2, func(c *Config) { c.Encrypt = encrypt })
		j.through(t, 0, 1).budget.Store(700_000)
		writeInOrder(t, j)
	}
}

func TestBlockedCallOutlivesItsConnections(t *testing.T) {
	j := startJob(t, 2, nil)
	network := j.through(t, 0, 1)
	var runs atomic.Int32
	release, result := make(chan struct{}), make(chan error)
	j.handle(methodTest, Control, func(*Request) ([]byte, error) { runs.Add(1); <-release; return nil, errors.New("answer") })
	go func() {
		_, _, err := j[0].Call(Call{To: 1, Method: methodTest})
		result <- err
	}()
	for n := range int64(3) {
		eventually(t, "the request arrives", func() bool { return j[1].Stats().MessagesReceived > n })
		network.cut()
	}
	close(release)
	if err := <-result; err == nil || err.Error() != "answer" || runs.Load() != 1 {
		t.Fatalf("ran %d times: %v", runs.Load(), err)
	}
}

func TestStragglersAreIgnored(t *testing.T) {
	var s session
	old, fresh, later := &inbound{dial: 1}, &inbound{dial: 2}, &inbound{dial: 3}
	first, second := frameHeader{slot: 3, seq: 1}, frameHeader{slot: 3, seq: 2}
	expect := func(what string, h frameHeader, in *inbound, wantRun bool, wantReply string) {
		t.Helper()
		if run, reply := s.admit(h, in); run != wantRun || string(reply) != wantReply {
			t.Fatalf("%s: run %v, reply %q", what, run, reply)
		}
	}
	expect("the resend, which overtook", first, fresh, true, "")
	expect("the original, while it runs", first, old, false, "")
	if s.finish(first, []byte("one")) != fresh {
		t.Fatal("the reply goes to the old connection")
	}
	expect("the original, after it ran", first, old, false, "")
	expect("another resend", first, later, false, "one")
	expect("the next call", second, later, true, "")
	s.finish(second, []byte("two"))
	expect("the original, after a newer call", first, old, false, "")
}
