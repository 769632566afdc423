package site

import (
	"net/netip"
	"testing"

	"github.com/lexfs/lexfs/internal/exit"
)

func TestFastest(t *testing.T) {
	addr := netip.MustParseAddr("10.0.0.1")
	all := []Link{
		{Name: "lo", Addr: netip.MustParseAddr("127.0.0.1")},
		{Name: "docker0", Addr: addr, Speed: 10_000, virtual: true},
		{Name: "eth0", Addr: addr, Speed: 1000},
		{Name: "eth1", Addr: addr, Speed: 25_000},
		{Name: "hsn1", Addr: addr},
		{Name: "hsn0", Addr: addr},
	}
	for pattern, want := range map[string]string{"": "hsn0", "eth*": "eth1", "lo, docker0, eth0": "eth0", "lo": "lo"} {
		if got, err := fastest(all, pattern); got.Name != want || err != nil {
			t.Errorf("%q chose %q, %v; want %q", pattern, got.Name, err, want)
		}
	}
	for pattern, want := range map[string]int{"ib0": exit.Unable, "eth[": exit.Usage} {
		if _, err := fastest(all, pattern); exit.Code(err) != want {
			t.Errorf("%q gave %v; want status %d", pattern, err, want)
		}
	}
}

func TestListenAddr(t *testing.T) {
	for listen, want := range map[string]string{
		"": "127.0.0.1:0", ":70": "127.0.0.1:70", "70": "127.0.0.1:70", "0.0.0.0:70": "127.0.0.1:70", "::": "127.0.0.1:0",
		" 127.0.0.9 ": "127.0.0.9:0", "n1:70": "n1:70", "::1": "[::1]:0", "[::1]": "[::1]:0", "[::1]:70": "[::1]:70",
	} {
		if got, err := ListenAddr(listen, "lo"); got != want || err != nil {
			t.Errorf("%q gave %q, %v; want %q", listen, got, err, want)
		}
	}
	for _, listen := range []string{"n1:70000", "n1:x", "a:b:c"} {
		if _, err := ListenAddr(listen, "lo"); exit.Code(err) != exit.Usage {
			t.Errorf("%q gave %v; want a usage error", listen, err)
		}
	}
}
