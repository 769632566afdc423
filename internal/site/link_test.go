package site

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/exit"
)

func TestChoose(t *testing.T) {
	addr := func(n byte) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, n}) }
	all := []Link{
		{Name: "lo", Addr: netip.MustParseAddr("127.0.0.1")},
		{Name: "docker0", Addr: addr(1), Speed: 10_000, virtual: true},
		{Name: "eth0", Addr: addr(2), Speed: 1000},
		{Name: "eth1", Addr: addr(3), Speed: 25_000},
		{Name: "eth2", Addr: addr(4), Speed: 20_000},
		{Name: "hsn1", Addr: addr(5)},
		{Name: "hsn0", Addr: addr(6)},
	}
	for pattern, want := range map[string]string{
		"": "hsn0", " ": "hsn0", "*": "hsn0 hsn1", "hsn*,hsn1": "hsn0 hsn1", "eth*": "eth1 eth2", "lo, docker0, eth0": "eth0", "lo": "lo",
	} {
		chosen, err := choose(all, pattern)
		var names []string
		for _, link := range chosen {
			names = append(names, link.Name)
		}
		if got := strings.Join(names, " "); got != want || err != nil {
			t.Errorf("%q chose %q, %v; want %q", pattern, got, err, want)
		}
	}
	for pattern, want := range map[string]int{"ib0": exit.Unable, "eth[": exit.Usage} {
		if _, err := choose(all, pattern); exit.Code(err) != want {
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
