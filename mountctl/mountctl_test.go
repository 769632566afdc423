package mountctl

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle"
)

// Real daemons are tested in test/faults. This reaches a moment that killing one would seldom hit.
func TestTheChairDiesHavingLetSomeGo(t *testing.T) {
	const nodes, patience = 4, 3 * time.Second
	var chairs [nodes]*chair
	for node := range chairs {
		e, err := wire.Listen(wire.Config{Job: "j", Node: node, Nodes: nodes, Secret: []byte("s"), Listen: "127.0.0.1:0", PeerTimeout: patience})
		if err != nil {
			t.Fatal(err)
		}
		defer e.Close()
		chairs[node] = newChair(e, nodes, patience, func(round, *verdict) {})
	}
	for _, c := range chairs {
		for node, other := range chairs {
			c.wire.SetPeer(node, other.wire.Addr())
		}
	}
	if err := chairs[0].wire.Close(); err != nil {
		t.Fatal(err)
	}
	var all sync.WaitGroup
	for node := 1; node < nodes; node++ {
		all.Go(func() {
			var err error
			if node == 2 { // the only one that did not hear of the round's end
				_, err = chairs[node].attend(arrival{Round: roundStopped})
			}
			own := verdict{Failures: []shuffle.Failure{{Path: fmt.Sprint("f", node)}}}
			p, lastErr := chairs[node].attend(arrival{Round: roundStored, Verdict: own})
			if err = errors.Join(err, lastErr); err != nil || !slices.Equal(p.Verdict.Dead, []int{0}) || len(p.Verdict.Failures) != nodes-1 {
				t.Errorf("node %d was told %+v, %v", node, p, err)
			}
		})
	}
	all.Wait()
}

func TestVerdict(t *testing.T) {
	v := verdict{Dead: []int{7, 9}}
	v.merge(verdict{Dead: []int{0, 1, 2, 7}})
	v.add(shuffle.Failure{Path: partial.Name("j", "dir/ckpt"), Node: 3, Cause: "disk full"}, shuffle.Failure{Path: "dir/ckpt", Cause: "later"})
	v.add(shuffle.Failure{Path: "a\nb", Cause: "lost"})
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
		v.add(shuffle.Failure{Path: fmt.Sprintf("%4096d", i), Cause: strings.Repeat("x", 1<<16)})
	}
	if text := v.String(); len(text) > wire.MaxHead*3/4 || !strings.HasSuffix(text, "and more") {
		t.Errorf("a verdict on many files has %d bytes", len(text))
	}
}

func TestResolve(t *testing.T) {
	top := resolve(t.TempDir())
	if err := errors.Join(os.MkdirAll(top+"/a/b", 0o755), os.Symlink("a/b", top+"/link"),
		os.Symlink("link/absent", top+"/dangling"), os.Symlink("loop", top+"/loop")); err != nil {
		t.Fatal(err)
	}
	t.Chdir(top + "/link")
	for name, want := range map[string]string{
		".": top + "/a/b", "..": top + "/a", "../{node}/": top + "/a/{node}", "/": "/",
		top + "/link/../new": top + "/a/new", top + "/dangling": top + "/a/b/absent", top + "/loop": top + "/loop",
	} {
		if got := resolve(name); got != want {
			t.Errorf("%s resolves to %s, want %s", name, got, want)
		}
	}
}
