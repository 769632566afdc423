PREFIX ?= /usr/local
DIST ?= dist
ARCHES ?= amd64 arm64
FORMATS ?= deb rpm
NFPM ?= CGO_ENABLED=0 go run -trimpath github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.45.2

# The nearest tag vX.Y.Z, or else the commit.
ifndef VERSION
VERSION := $(patsubst v%,%,$(shell git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null || \
	echo "0.1.0+g$$(git describe --always --dirty 2>/dev/null || echo unknown)"))
endif
BUILD = CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags '-X github.com/lexfs/lexfs/internal/version.release=$(VERSION)'

# The race detector needs a C compiler.
RACE ?= $(shell [ "$$(go env CGO_ENABLED)" = 1 ] && command -v $$(go env CC) >/dev/null && echo -race)

.PHONY: build test demo install package clean

build:
	$(BUILD) -o bin/lexfs ./cmd/lexfs

# Most packages' tests start several daemons, so two packages at once are enough.
test:
	go test $(RACE) -p 2 -timeout 15m ./...

demo: build
	CGO_ENABLED=0 go run -trimpath ./bench/internal/demo bin/lexfs

install: build
	packaging/install bin/lexfs bin/lexfs "$(DESTDIR)" "$(PREFIX)"

package: build $(ARCHES:%=package-%)

package-%: build
	rm -rf "$(DIST)/$*"
	GOOS=linux GOARCH=$* $(BUILD) -o "$(DIST)/$*/lexfs" ./cmd/lexfs
	packaging/install "$(DIST)/$*/lexfs" bin/lexfs "$(DIST)/$*" /usr
	tar -C "$(DIST)/$*" --owner=0 --group=0 --transform 's,^usr,lexfs-$(VERSION),' \
		-czf "$(DIST)/lexfs-$(VERSION)-linux-$*.tar.gz" usr
	cd "$(DIST)/$*" && for format in $(FORMATS); do \
		ARCH=$* VERSION=$(VERSION) $(NFPM) package -f "$(CURDIR)/packaging/nfpm.yaml" -p $$format -t .. || exit; \
	done
	rm -rf "$(DIST)/$*"

clean:
	rm -rf bin dist
