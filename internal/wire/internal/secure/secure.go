// Package secure starts TLS between two ends that share a secret.
package secure

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
)

// Start starts TLS 1.3. Both ends derive one key from the seed, and accept only a peer that signs with it. So there
// is no certificate to manage.
func Start(c net.Conn, seed []byte, caller bool) (net.Conn, error) {
	key := ed25519.NewKeyFromSeed(seed)
	public := key.Public().(ed25519.PublicKey)
	template := new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:                  tls.RequireAnyClientCert,
		InsecureSkipVerify:          true, // there is no chain: VerifyConnection checks the key itself
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		VerifyConnection: func(s tls.ConnectionState) error {
			if len(s.PeerCertificates) == 0 || !public.Equal(s.PeerCertificates[0].PublicKey) {
				return errors.New("the TLS key is not this job's")
			}
			return nil
		},
	}
	start := tls.Server
	if caller {
		start = tls.Client
	}
	secured := start(c, config)
	return secured, secured.Handshake()
}
