package site

import (
	"slices"
	"strings"
	"testing"
)

func TestExpandHosts(t *testing.T) {
	for list, want := range map[string]string{
		"n1":                "n1",
		"n[01-03,07],login": "n01 n02 n03 n07 login",
		"n[8-11]":           "n8 n9 n10 n11",
		"n[098-100]-ib":     "n098-ib n099-ib n100-ib",
		"r[1-2]n[0,5]":      "r1n0 r1n5 r2n0 r2n5",
		" b, a\r\nb ":       "b a",
		"n[1, 3]":           "n1 n3",
	} {
		if got, err := expandHosts(list); err != nil || strings.Join(got, " ") != want {
			t.Errorf("%q gave %q, %v; want %q", list, got, err, want)
		}
	}
	for list, want := range map[string]string{
		"": "empty", "n[1-2": "brackets", "n1]": "brackets", "n[3-1]": "rising range", "n[a]": "rising range", "n[]": "rising range",
		"n[0-9223372036854775807]": "more than", "a[1-999]b[1-999]": "more than",
	} {
		if _, err := expandHosts(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v; want %q", list, err, want)
		}
	}
}

func TestFromNodelist(t *testing.T) {
	for host, want := range map[string]int{"n02": 1, "N07.cluster.org": 4, "big": 5} {
		if node, nodes, err := FromNodelist("n[01-04,07],big.cluster.org", host); node != want || nodes != 6 || err != nil {
			t.Errorf("%s is node %d of %d, %v; want %d of 6", host, node, nodes, err, want)
		}
	}
	if _, _, err := FromNodelist("n[01-04]", "n2"); err == nil || !strings.Contains(err.Error(), "--node") {
		t.Errorf("a host outside the list gave %v", err)
	}
}

func FuzzExpandHosts(f *testing.F) {
	f.Add("n[01-04,07],r[1-2]n[3]x")
	f.Fuzz(func(t *testing.T, list string) {
		hosts, err := expandHosts(list)
		if err != nil {
			return
		}
		if again, err := expandHosts(strings.Join(hosts, ",")); err != nil || !slices.Equal(again, hosts) {
			t.Errorf("%q expands to %q, and that to %q, %v", list, hosts, again, err)
		}
	})
}
