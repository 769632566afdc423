package site

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/lexfs/lexfs/internal/exit"
)

// Link is a network interface that is up and has an address for peers.
type Link struct {
	Name  string
	Addr  netip.Addr
	Speed int // Mb/s, or 0 if the driver does not tell

	virtual bool // leads to this machine's containers or to a tunnel, whatever speed it claims
}

// ListenAddr is the host:port on which a daemon listens and which it gives its
// peers. What listen leaves out comes from the fastest link that matches
// pattern, and from the system.
func ListenAddr(listen, pattern string) (string, error) {
	addrs, err := ListenAddrs(listen, pattern)
	if err != nil {
		return "", err
	}
	return addrs[0], nil
}

// ListenAddrs is ListenAddr, followed by an address on each further link that ChooseLinks gives.
func ListenAddrs(listen, pattern string) ([]string, error) {
	listen = strings.TrimSpace(listen)
	host, port, err := net.SplitHostPort(listen)
	if err != nil {
		host, port = strings.Trim(listen, "[]"), "0"
		if _, err := netip.ParseAddr(host); err != nil && strings.Contains(host, ":") {
			return nil, exit.Errorf(exit.Usage, "--listen %q: write HOST, HOST:PORT or :PORT", listen)
		}
		if number(host, -1) >= 0 {
			host, port = "", host
		}
	}
	if _, err := strconv.ParseUint(cmp.Or(port, "0"), 10, 16); err != nil {
		return nil, exit.Errorf(exit.Usage, "--listen %q: the port must be a number below 65536", listen)
	}
	port = cmp.Or(port, "0")
	// Peers cannot connect to 0.0.0.0.
	if addr, err := netip.ParseAddr(host); host != "" && (err != nil || !addr.IsUnspecified()) {
		return []string{net.JoinHostPort(host, port)}, nil
	}
	chosen, err := ChooseLinks(pattern)
	var addrs []string
	for _, link := range chosen {
		addrs = append(addrs, net.JoinHostPort(link.Addr.String(), port))
	}
	return addrs, err
}

// ChooseLinks returns the links whose name matches pattern, a list of wildcards such as "hsn*,ib0", with the
// fastest first. Traffic is spread evenly, so it leaves out those with less than half of that speed. The empty
// pattern gives only the machine's fastest link, since nothing says that peers can reach the others.
func ChooseLinks(pattern string) ([]Link, error) {
	all, err := links()
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "cannot list the network interfaces (%v): give --listen", err)
	}
	return choose(all, pattern)
}

func choose(all []Link, pattern string) ([]Link, error) {
	var matching []Link
	var names []string
	for _, link := range all {
		names = append(names, link.Name)
		for wildcard := range strings.SplitSeq(cmp.Or(strings.TrimSpace(pattern), "*"), ",") {
			ok, err := path.Match(strings.TrimSpace(wildcard), link.Name)
			if err != nil {
				return nil, exit.Errorf(exit.Usage, "--interface %q: %v; write it like hsn0 or 'ib*'", pattern, err)
			}
			if ok {
				matching = append(matching, link)
			}
		}
	}
	if len(matching) == 0 {
		return nil, exit.Errorf(exit.Unable, "no interface that is up and has an address matches %q: choose among [%s] with --interface",
			cmp.Or(pattern, "*"), strings.Join(names, " "))
	}
	// Ties go by name, so that all nodes choose the same network.
	slices.SortFunc(matching, func(a, b Link) int {
		return cmp.Or(cmp.Compare(b.worth(), a.worth()), cmp.Compare(a.Name, b.Name))
	})
	chosen, best := []Link{matching[0]}, matching[0].worth()
	for _, link := range matching {
		taken := slices.ContainsFunc(chosen, func(l Link) bool { return l.Addr == link.Addr })
		if strings.TrimSpace(pattern) != "" && !taken && (link.worth() == best || best > 0 && 2*link.worth() >= best) {
			chosen = append(chosen, link)
		}
	}
	return chosen, nil
}

// worth is the speed that a link is taken to have.
func (l Link) worth() int {
	switch {
	case l.Addr.IsLoopback():
		return -2
	case l.virtual:
		return -1
	case l.Speed == 0 && hasPrefix(l.Name, "hsn", "ib", "opa", "ipogif"):
		return 100_000 // these fabrics' drivers often tell no speed
	}
	return l.Speed
}

func hasPrefix(name string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(name, p) })
}

func links() ([]Link, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var all []Link
	for _, in := range interfaces {
		if in.Flags&net.FlagUp == 0 || in.Flags&net.FlagRunning == 0 {
			continue
		}
		addr, ok := peerAddr(in)
		if !ok {
			continue
		}
		speed, _ := os.ReadFile(fmt.Sprintf("/sys/class/net/%s/speed", in.Name))
		all = append(all, Link{
			Name: in.Name, Addr: addr, Speed: number(strings.TrimSpace(string(speed)), 0),
			virtual: hasPrefix(in.Name, "docker", "podman", "virbr", "br-", "veth", "cni", "tun", "tap"),
		})
	}
	return all, nil
}

// peerAddr is an interface's first IPv4 address, or else its first IPv6 one.
// Link-local addresses mean nothing to a peer.
func peerAddr(in net.Interface) (best netip.Addr, ok bool) {
	addrs, _ := in.Addrs()
	for _, a := range addrs {
		prefix, err := netip.ParsePrefix(a.String())
		if err != nil || prefix.Addr().IsLinkLocalUnicast() {
			continue
		}
		if !best.IsValid() || prefix.Addr().Is4() && !best.Is4() {
			best = prefix.Addr()
		}
	}
	return best, best.IsValid()
}
