package daemon

import "testing"

func TestSimulatedNodesShareWhatTheyPrepare(t *testing.T) {
	for _, c := range []struct {
		addr  string
		nodes int
		mib   int64
	}{{"10.0.0.1:7", 64, 128}, {"@socket", 1, 128}, {"127.0.0.1:7", 2, 128}, {"127.0.0.1:7", 64, 8}, {"[::1]:7", 16, 32}} {
		if got := mostPrepared(c.addr, c.nodes); got != c.mib<<20 {
			t.Errorf("%d nodes at %s: got %d bytes, want %d MiB", c.nodes, c.addr, got, c.mib)
		}
	}
}
