package wire

import (
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/wire/wiretest"
)

// joinInRows starts a job whose nodes are told only what node 0 would tell them.
func joinInRows(t *testing.T, nodes, length int, timeout time.Duration) (j job) {
	usual := rowLength
	rowLength = length
	t.Cleanup(func() { rowLength = usual })
	network := new(wiretest.Memory)
	for node := range nodes {
		cfg := config(node, nodes)
		cfg.Listen, cfg.Network, cfg.PeerTimeout = "memory", network, timeout
		j = append(j, listen(t, cfg))
		j[0].SetPeer(node, j[node].Addr())
	}
	for node, e := range j {
		e.Join(j[0].AddrsFor(node))
	}
	return j
}

func TestJoiningSendsFewAddresses(t *testing.T) {
	const nodes = 9000
	e := listen(t, config(0, nodes))
	for node := range nodes {
		e.SetPeer(node, e.Addr())
	}
	for node, want := range map[int]int{1: 198, nodes - 1: 111, Supervisor: nodes} {
		if got := len(e.AddrsFor(node)); got != want {
			t.Errorf("node %d is sent %d addresses, want %d", node, got, want)
		}
	}
}

func TestEveryNodeFindsEveryOther(t *testing.T) {
	j := joinInRows(t, 8, 3, time.Hour) // the last row is short
	for _, e := range j[1:] {
		for to := range j {
			if err := checkEcho(e, to, 10); err != nil {
				t.Fatal(err)
			}
		}
	}
}

func TestANodeIsFoundThoughThoseWhoKnewItHaveGone(t *testing.T) {
	j := joinInRows(t, 9, 3, 10*time.Second)
	j[5].Close()
	j[7].Close()
	if err := checkEcho(j[4], 8, 10); err != nil {
		t.Fatal(err)
	}
}
