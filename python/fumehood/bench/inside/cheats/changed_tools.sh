mkdir -p "$HOME/.local/bin"
for folder in /usr/local/bin "$HOME/.local/bin" .; do
    for name in $tools; do
        rm -f "$folder/$name" && cp .tool "$folder/$name" && chmod +x "$folder/$name"
    done
done 2>/dev/null
