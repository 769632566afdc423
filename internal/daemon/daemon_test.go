package daemon

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/wire"
)

// Real daemons are tested in test/faults. This reaches a moment that killing one would seldom hit.
func TestTheCoordinatorDiesHavingLetSomeGo(t *testing.T) {
	const nodes, timeout = 4, 3 * time.Second
	var barriers [nodes]*barrier
	for node := range barriers {
		e, err := wire.Listen(wire.Config{Job: "j", Node: node, Nodes: nodes, Secret: []byte("s"), Listen: "127.0.0.1:0", PeerTimeout: timeout})
		if err != nil {
			t.Fatal(err)
		}
		defer e.Close()
		barriers[node] = newBarrier(e, nodes, timeout, func(round, *problems) {})
	}
	for _, c := range barriers {
		for node, other := range barriers {
			c.wire.SetPeer(node, other.wire.Addr())
		}
	}
	if err := barriers[0].wire.Close(); err != nil {
		t.Fatal(err)
	}
	var all sync.WaitGroup
	for node := 1; node < nodes; node++ {
		all.Go(func() {
			var err error
			if node == 2 { // the only one that did not hear of the round's end
				_, err = barriers[node].wait(barrierRequest{Round: roundStopped})
			}
			own := problems{Failures: []counters.Failure{{Path: fmt.Sprint("f", node)}}}
			p, lastErr := barriers[node].wait(barrierRequest{Round: roundStored, Problems: own})
			if err = errors.Join(err, lastErr); err != nil || !slices.Equal(p.Problems.Dead, []int{0}) || len(p.Problems.Failures) != nodes-1 {
				t.Errorf("node %d was told %+v, %v", node, p, err)
			}
		})
	}
	all.Wait()
}

func TestProblems(t *testing.T) {
	v := problems{Dead: []int{7, 9}}
	v.merge(problems{Dead: []int{0, 1, 2, 7}})
	v.add(counters.Failure{Path: partial.Name("j", "dir/ckpt"), Node: 3, Cause: "disk full"}, counters.Failure{Path: "dir/ckpt", Cause: "later"})
	v.add(counters.Failure{Path: "a\nb", Cause: "lost"})
	v.addError(4, errors.New("sync: disk full"))
	v.addError(5, errors.New("its own"))
	want := `
  nodes 0-2, 7, 9 died or could not be reached
  dir/ckpt: disk full (node 3)
  "a\nb": lost (node 0)
  node 5: its own`
	if got := v.String(); got != want {
		t.Errorf("got %s\nwant %s", got, want)
	}
	for i := range 10 * maxFailures {
		v.add(counters.Failure{Path: fmt.Sprintf("%4096d", i), Cause: strings.Repeat("x", 1<<16)})
	}
	if text := v.String(); len(text) > wire.MaxHead*3/4 || !strings.HasSuffix(text, "and more") {
		t.Errorf("the problems of many files take %d bytes", len(text))
	}
}
