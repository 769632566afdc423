package wire

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
)

var combinedTest = NewCombined[int, []byte]("test.combined")

func queued(e *Endpoint, to int) int {
	q := &e.peer(to).queue
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.calls)
}

// behind has all callers queue behind one message, and then lets that go.
func behind(t *testing.T, callers int, call func(j job, i int), serve func(i int, waiting func()) ([]byte, error)) (messages int64) {
	var sent atomic.Int64
	j := startJob(t, 2, func(c *Config) {
		c.Trace = func(_ int, method string) {
			if method == methodCombined.name || method == methodLater.name {
				sent.Add(1)
			}
		}
	})
	begun, gate := make(chan None), make(chan None)
	combinedTest.Serve(j[1], func(_, i int, waiting func()) ([]byte, error) {
		if i > 0 {
			return serve(i, waiting)
		}
		close(begun)
		<-gate
		return nil, nil
	})
	var all sync.WaitGroup
	all.Go(func() { _, _ = combinedTest.Call(j[0], 1, 0) })
	<-begun
	for i := 1; i <= callers; i++ {
		all.Go(func() { call(j, i) })
	}
	eventually(t, "the queue to fill", func() bool { return queued(j[0], 1) == callers })
	close(gate)
	all.Wait()
	return sent.Load() - 1
}

func TestCombinedCallsShareAMessageAndKeepTheirOwnReplies(t *testing.T) {
	for size, want := range map[int]int64{1: 1, combinedRoom / 3: 14} { // two of the 15 large replies fit
		messages := behind(t, 30, func(j job, i int) {
			got, err := combinedTest.Call(j[0], 1, i)
			if i%2 == 0 && !errors.Is(err, syscall.Errno(i)) || i%2 == 1 && (err != nil || len(got) != size+i) {
				t.Errorf("call %d got %d bytes and %v", i, len(got), err)
			}
		}, func(i int, _ func()) ([]byte, error) {
			if i%2 == 0 {
				return nil, syscall.Errno(i)
			}
			return make([]byte, size+i), nil
		})
		if messages != want {
			t.Errorf("replies of %d bytes took %d messages, want %d", size, messages, want)
		}
	}
}

func TestACombinedCallThatWaitsHoldsUpNoOther(t *testing.T) {
	second := make(chan None)
	behind(t, 2, func(j job, i int) {
		if got, err := combinedTest.Call(j[0], 1, i); err != nil || len(got) != i {
			t.Errorf("call %d got %d bytes and %v", i, len(got), err)
		}
		if i == 2 {
			close(second)
		}
	}, func(i int, waiting func()) ([]byte, error) {
		if i == 1 {
			waiting()
			<-second
		}
		return make([]byte, i), nil
	})
}

func TestADeathEndsCombinedCallsWhetherSentOrQueued(t *testing.T) {
	j, begun, never := startJob(t, 2, nil), make(chan None, 3), make(chan None)
	defer close(never)
	combinedTest.Serve(j[1], func(_, i int, waiting func()) ([]byte, error) {
		if i == 0 {
			waiting()
		}
		begun <- None{}
		<-never
		return nil, nil
	})
	var all sync.WaitGroup
	for i := range 3 {
		all.Go(func() {
			if _, err := combinedTest.Call(j[0], 1, i); !errors.Is(err, ErrDead) {
				t.Errorf("call %d ended with %v", i, err)
			}
		})
		if i < 2 {
			<-begun
		}
	}
	eventually(t, "the last call to queue", func() bool { return queued(j[0], 1) == 1 })
	j[0].peer(1).declareDead(errors.New("by the test"), false)
	all.Wait()
}
